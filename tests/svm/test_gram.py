import pytest
import torch
from torch.testing import assert_close

from clod_torch.svm.gram import fill_gram_matrix


@pytest.mark.parametrize("quantize, tolerance", [(False, 0.01), (True, 4)])
def test_fill_gram_matrix_matches_centered_product(quantize, tolerance):
    x = torch.randn(300, 2000) + 3  # two tiles of rows, and two blocks of columns
    centered = x.double() - x.double().mean(0)
    gram = torch.full((300, 300), torch.nan)
    metrics = list(fill_gram_matrix(gram, x, quantize=quantize))
    assert_close(gram.double(), centered @ centered.T, atol=tolerance, rtol=0)
    assert metrics[-1] == {"gram": 1}
