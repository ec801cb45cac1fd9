import pytest
from helpers import run_cli


@pytest.fixture(scope="session")
def classification_directory(tmp_path_factory, dataset_root, config_path):
    """The output of `clod fit --task classification --test true`."""
    out = tmp_path_factory.mktemp("classification")
    options = {"config": config_path, "data__root": dataset_root, "task": "classification"}
    assert run_cli("fit", **options, out=out, test=True) == 0
    return out
