"""The faster ways that only many rows take, against float64 oracles."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from oddlens import Evidence, Sample, scores
from oddlens.errors import InputError, ModelError
from oddlens.scores import neighbours

BANK, QUERIES, WIDTH = 5003, 1100, 130


@pytest.fixture(autouse=True)
def screening_at_this_size(monkeypatch):
    for limit in ("QUERIES", "WIDTH", "ROWS", "ROWS_A_CANDIDATE"):
        monkeypatch.setattr(neighbours, f"_LEAST_{limit}", 128)


def features(kind):
    random = np.random.default_rng(0)
    noise = random.normal(size=(BANK + QUERIES, WIDTH))
    rows = {
        "rectified": lambda: noise.clip(0),
        "sparse": lambda: (noise - 1.5).clip(0) + 1e-3,
        "binary": lambda: noise > 1,
        "a few loud channels": lambda: noise * random.lognormal(0, 2, WIDTH) + 3,
        "a standing camera": lambda: noise[np.arange(len(noise)) % 7] + 1e-2 * noise[::-1],
        "all alike": lambda: np.ones_like(noise),
    }[kind]()
    return torch.from_numpy(rows.astype(np.float32)).split(BANK)


def bare(rows):
    return Evidence(rows, rows[:, :0])


@pytest.mark.parametrize("k", [1, 7])
@pytest.mark.parametrize(
    "kind", ["rectified", "sparse", "binary", "a few loud channels", "a standing camera", "all alike"]
)
def test_knn_of_many_queries_is_exact(kind, k):
    bank, queries = features(kind)
    score, sample = scores.KNN(k), Sample.of(bare(bank))
    score.fit(sample)
    assert neighbours.worth_screening(queries, score.neighbours, k) == neighbours.multiplies_bytes()
    oracle = NearestNeighbors().fit(normalize(bank.double()))
    expected = oracle.kneighbors(normalize(queries.double()), k)[0][:, -1]
    # Squares, since the root magnifies float32's rounding near zero.
    np.testing.assert_allclose(score(bare(queries)).square(), expected**2, atol=1e-5)
    own = oracle.kneighbors(normalize(sample.part(slice(QUERIES)).features.double()), k + 1)[0][:, -1]
    np.testing.assert_allclose(score.normal_scores(sample, QUERIES).square(), own**2, atol=1e-5)


def test_knn_of_many_pixels_keeps_their_places_faults_and_gradients():
    bank, queries = features("rectified")
    score = scores.KNN(3, skip_self=True)
    score.fit(Sample.of(bare(bank)))
    queries[::2] = bank[: QUERIES // 2]
    few_at_a_time = torch.cat([score(bare(part)) for part in queries.split(100)])
    maps = queries.view(2, 22, 25, WIDTH).permute(0, 3, 1, 2)
    torch.testing.assert_close(score(bare(maps)), few_at_a_time.view(2, 22, 25))
    assert score(bare(queries.clone().requires_grad_())).requires_grad
    queries[5, 5] = torch.nan
    assert score(bare(queries)).isnan().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("dead", [0, 3])
def test_mahalanobis_of_wide_features_far_from_zero(dead):
    bank, queries = (rows + 100 for rows in features("rectified"))
    bank[:, :dead] = queries[:, :dead] = 0
    labels = torch.arange(BANK) * 3 // BANK * 5
    score = scores.Mahalanobis()
    score.fit(Sample.of(bare(bank), labels))
    rows = bank.double().numpy()
    centres = np.stack([rows[labels == label].mean(0) for label in (0, 5, 10)])
    precision = np.linalg.pinv(np.cov((rows - centres[labels // 5]).T, bias=True))
    expected = cdist(queries[:50].double(), centres, "mahalanobis", VI=precision).min(1)
    np.testing.assert_allclose(score(bare(queries[:50])), expected, rtol=1e-4)


def test_a_sample_of_rows_equals_a_filled_one_and_never_writes_to_them():
    rows = features("rectified")[1]
    evidence, before = Evidence(rows, rows[:, :4] * 2 + 1), rows.clone()
    whole, filled = Sample.of(evidence), Sample(len(rows))
    filled.add(evidence, range(len(rows)))
    assert whole.part(slice(-9, None)).features.equal(filled.evidence.features[-9:])
    torch.testing.assert_close((whole.covariance, whole.head), (filled.covariance, filled.head), atol=1e-5, rtol=0)
    for sample in (whole, filled):
        sample.add(evidence.map(torch.neg), range(len(rows), 2 * len(rows)))
    assert rows.equal(before) and whole.labels.equal(filled.labels) and whole.covariance.equal(filled.covariance)


def test_a_sample_of_rows_refuses_bad_ones():
    rows = torch.ones(5, 3)
    with pytest.raises(InputError, match="4 labels for 5 rows"):
        Sample.of(bare(rows), torch.zeros(4))
    with pytest.raises(ModelError, match="NaN"):
        Sample.of(bare(rows / 0))
