import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from clod_torch.ops.dpm import correlation

MIRROR = torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, -1.0]])


@pytest.mark.parametrize("count", [2, 20, 70, 100])
@pytest.mark.parametrize("height, width", [(6, 6), (4, 5), (7, 1)])
def test_each_correlator_matches_conv2d(count, height, width, monkeypatch):
    maps, filters = torch.randn(2, 3, 8, 11), torch.randn(count, 3, height, width)
    filters_and_mirrors = torch.cat(
        [filters, torch.einsum("dc,nchw->ndhw", MIRROR, filters.flip(3))]
    )
    expected = F.conv2d(maps, filters_and_mirrors, padding=(height - 1, width - 1)).permute(
        0, 2, 3, 1
    )

    def correlate(dtype, filter_slice=slice(None)):
        bank = correlation.FilterBank(filters[filter_slice], MIRROR, dtype)
        return bank.correlate(bank.prepare(maps.permute(0, 2, 3, 1)), slice(None))

    assert_close(correlate(torch.float32).flatten(3), expected, atol=2e-4, rtol=0)
    quantized = []
    for is_fast in (True, False):
        monkeypatch.setattr(
            correlation, "has_fast_int8_matmul", lambda device, is_fast=is_fast: is_fast
        )
        quantized.append(correlate(torch.int8))
        assert torch.equal(correlate(torch.int8, slice(1)), quantized[-1][..., :1])
    assert torch.equal(*quantized)
    assert (quantized[0].flatten(3) - expected).std() < 0.03 * expected.std()
