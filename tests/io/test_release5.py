import pytest
from scipy.io import savemat

from clod_torch import ClodError
from clod_torch.io.release5 import read_release5


@pytest.mark.parametrize(
    "model, cause",
    [
        ({"class": "inriaperson", "type": "M"}, "INRIA person model is not supported"),
        ({"class": "person", "type": "G"}, "grammar models are not supported"),
    ],
)
def test_unsupported_model_is_named(tmp_path, model, cause):
    savemat(tmp_path / "a_final.mat", {"model": model})
    with pytest.raises(ClodError, match=f"a_final.mat.*{cause}"):
        read_release5(tmp_path / "a_final.mat")
