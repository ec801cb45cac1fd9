import pytest
import torch
from torch.testing import assert_close

from clod_torch import ops
from clod_torch.ops.encoding import knn


@pytest.mark.parametrize("word_count, k", [(7, 5), (333, 5), (6001, 5), (6001, 1)])
def test_nearest_words_matches_brute_force(word_count, k):
    vectors, codebook = torch.randn(300, 16), torch.randn(word_count, 16)
    distances = torch.cdist(vectors.double(), codebook.double())
    actual = distances.gather(1, ops.nearest_words(vectors, codebook, k))
    assert_close(actual, distances.topk(k, largest=False).values, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_word_index_search_is_exact_within_shortlist(monkeypatch, dtype, tolerance):
    monkeypatch.setattr(knn, "get_low_precision_dtype", lambda device: dtype)
    vectors, codebook = torch.randn(3000, 4), torch.randn(400, 4)
    index = ops.build_word_index(vectors, codebook, ops.kmeans(vectors, 12).centres, 100, 5)
    words = ops.llc_encode(vectors, codebook, shortlists=index).words
    shortlists = index.words[torch.cdist(vectors, index.centres).argmin(1)]
    distances = torch.cdist(vectors.double(), codebook.double())
    expected = distances.gather(1, shortlists).topk(5, largest=False).values
    assert (distances.gather(1, words) - expected).abs().quantile(0.995) < tolerance
    assert (words == ops.nearest_words(vectors, codebook, 5)).float().mean() > 0.9
