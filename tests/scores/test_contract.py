"""What every score must do. A new name in SCORES is tested here, and needs an oracle."""

import json

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from score_oracles import ORACLES, Rows, head_dropout, hybrid
from sklearn.preprocessing import normalize

from oddlens import Evidence, Sample
from oddlens.errors import InputError, NotFittedError
from oddlens.parts import build, restore
from oddlens.scores import KNN, SCORES, make_score

WIDTH, CLASSES = 16, 4
every_score = pytest.mark.parametrize("name", SCORES)


def evidence(rows, seed, strange=False):
    """Four clusters in a subspace, or rows that lie off it and belong to no class."""
    random = torch.Generator().manual_seed(seed)
    features = torch.randn(rows, WIDTH, generator=random) * torch.linspace(1, 0.05, WIDTH) * 0.5
    if strange:
        features[:, -6:] += 2 * torch.randn(rows, 6, generator=random)
    else:
        features[torch.arange(rows), torch.arange(rows) % CLASSES] += 4
    logits = 2 * features[:, :CLASSES] + torch.linspace(-0.2, 0.2, CLASSES)
    return Evidence(features, logits, (features[:, :5], features[:, :6] / 2, features[:, :7] * 2))


def as_rows(evidence):
    h, z, *layers = (tensor.double().numpy() for tensor in evidence.tensors)
    return Rows(h, z, tuple(layers))


NORMAL, FRESH, STRANGE = evidence(600, 0), evidence(60, 1), evidence(60, 2, strange=True)
MIXED = Evidence.cat([FRESH, STRANGE])


def fitted(name):
    score = make_score(name)
    score.fit(Sample.of(NORMAL))
    return score


@every_score
def test_equals_its_formula_in_float64(name):
    score, normal, rows = fitted(name), as_rows(Sample.of(NORMAL).evidence), as_rows(MIXED)
    if name == "head-dropout":
        masks = torch.rand(8, WIDTH, generator=torch.Generator().manual_seed(0)) >= 0.25
        expected = head_dropout(normal, rows, masks.numpy() / 0.75)
    else:
        expected = ORACLES[name](normal, rows)
    np.testing.assert_allclose(score(MIXED), expected, atol=1e-4, rtol=1e-5)


@every_score
def test_is_larger_for_strange_input(name):
    score = fitted(name)
    assert score(STRANGE).median() > score(FRESH).median()


@every_score
def test_scores_images_boxes_and_maps_alike(name):
    score = fitted(name)
    rows = score(MIXED)
    boxes = score(MIXED.map(lambda tensor: tensor.T[None]))
    maps = score(MIXED.map(lambda tensor: tensor.reshape(2, 6, 10, -1).movedim(-1, 1).contiguous()))
    assert (rows.shape, boxes.shape, maps.shape) == ((120,), (1, 120), (2, 6, 10))
    torch.testing.assert_close(boxes[0], rows, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(maps.flatten(), rows, atol=1e-4, rtol=1e-5)


@every_score
def test_takes_empty_input_and_half_precision(name):
    score = fitted(name)
    assert score(MIXED[:0]).shape == (0,)
    halves = MIXED.map(torch.Tensor.half)
    assert score(halves).dtype == torch.float32
    assert score(halves).equal(score(halves.map(torch.Tensor.float)))


@every_score
def test_is_rebuilt_from_json_and_tensors(name):
    score = fitted(name)
    copy = build(json.loads(json.dumps(score.config())))
    restore(copy, score.state_dict())
    assert copy(MIXED).equal(score(MIXED))


@every_score
def test_is_differentiable(name):
    leaves = MIXED.map(lambda tensor: tensor.clone().requires_grad_())
    fitted(name)(leaves).sum().backward()
    gradients = torch.cat([tensor.grad.flatten() for tensor in leaves.tensors if tensor.grad is not None])
    assert gradients.isfinite().all() and gradients.any()


@pytest.mark.parametrize("name", [name for name in SCORES if not make_score(name).fitted])
def test_says_so_before_fitting(name):
    with pytest.raises(NotFittedError):
        make_score(name)(MIXED)


def test_the_hybrid_takes_its_settings_and_tiles_large_maps_seamlessly():
    large = evidence(3 * 150 * 200, 3)
    maps = large.map(lambda tensor: tensor.reshape(3, 150, 200, -1).movedim(-1, 1).contiguous())
    expected = hybrid(as_rows(NORMAL), as_rows(large), alpha=0.3, temperature=2, rank=5)
    np.testing.assert_allclose(fitted("hybrid:alpha=0.3,temperature=2,rank=5")(maps).flatten(), expected, atol=1e-4)


def test_knn_does_not_take_a_normal_row_for_its_own_neighbour():
    sample, score = Sample.of(NORMAL), KNN(k=3)
    score.fit(sample)
    unit = torch.nn.functional.normalize(sample.evidence.features.double())
    torch.testing.assert_close(
        score.normal_scores(sample).double(), torch.cdist(unit, unit).sort().values[:, 3], atol=1e-4, rtol=0
    )
    skipping = fitted("knn:k=3,skip_self=true")
    torch.testing.assert_close(skipping(sample.evidence), score.normal_scores(sample), atol=1e-4, rtol=0)
    torch.testing.assert_close(skipping(MIXED), score(MIXED))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hybird", "did you mean 'hybrid'"),
        ("hybrid:alfa=1", "alfa"),
        ("hybrid:alpha=2", "between 0 and 1"),
        ("hybrid:alpha=high", "name:key=value"),
        ("energy+gausian", "did you mean 'gaussian'"),
    ],
)
def test_a_mistyped_score_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        make_score(text)


@pytest.mark.parametrize("name", ["hybrid", "mahalanobis", "vim", "knn", "knn:k=20"])
def test_wide_features_take_faster_paths_to_the_same_answer(name):
    features = torch.randn(14_000, 200) * torch.linspace(2, 0.1, 200) + 1
    everything = Evidence(features, features @ torch.randn(CLASSES, 200).T / 10)
    normal, fresh = as_rows(everything[100:]), as_rows(everything[:100])
    score = make_score(name)
    score.fit(Sample.of(everything[100:]))
    if name == "knn:k=20":
        expected = np.sort(cdist(normalize(fresh.h), normalize(normal.h)))[:, 19]
    else:
        expected = ORACLES[name](normal, fresh)
    # ViM takes its scale from a part of the rows.
    np.testing.assert_allclose(score(everything[:100]), expected, atol=0.02 if name == "vim" else 1e-4)


@pytest.mark.parametrize("name", ["msp", "max-logit", "entropy", "energy", "mahalanobis", "knn:k=5", "vim"])
def test_ranks_inputs_as_pytorch_ood_does(name):
    from pytorch_ood import detector

    weight, bias = 2 * torch.eye(CLASSES, WIDTH), torch.linspace(-0.2, 0.2, CLASSES)
    peer = {
        "msp": detector.MaxSoftmax(None),
        "max-logit": detector.MaxLogit(None),
        "entropy": detector.Entropy(None),
        "energy": detector.EnergyBased(None),
        "mahalanobis": detector.Mahalanobis(None),
        "knn:k=5": detector.KNN(None, k=5),
        "vim": detector.ViM(None, WIDTH // 2, weight, bias),
    }[name]
    if hasattr(peer, "predict_logits"):
        theirs = peer.predict_logits(MIXED.logits)
    else:
        theirs = peer.fit_features(NORMAL.features, NORMAL.logits.argmax(1)).predict_features(MIXED.features)
    assert spearmanr(fitted(name)(MIXED), theirs).statistic > 0.9999
