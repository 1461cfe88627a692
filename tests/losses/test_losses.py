"""Each loss against a row-by-row float64 rendering of its formula."""

import itertools

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import chi2
from torch import nn

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.losses import (
    LOSSES,
    UNKNOWN,
    VOID,
    ClusterFocalLoss,
    EnergyHinge,
    IILoss,
    LogitNorm,
    OutlierExposure,
    SemanticHinge,
    VirtualOutliers,
)

LABELS = torch.tensor([0, 1, 2, UNKNOWN, 0, VOID, 1, UNKNOWN] * 6)
NORMAL, OUTLYING = (LABELS >= 0).numpy(), (LABELS == UNKNOWN).numpy()


def draw(rows=48):
    features = torch.randn(rows, 5)
    return Evidence(features, 3 * torch.randn(rows, 3), (torch.randn(rows, 4), features))


def array(tensor):
    return tensor.detach().double().numpy()


def means(points):
    return np.stack([points[LABELS.numpy() == label].mean(0) for label in range(3)])


def cosines(points, centres):
    return np.array([[p @ c / np.linalg.norm(p) / np.linalg.norm(c) for c in centres] for p in points])


def hinge(energy, low, high):
    return np.mean(np.maximum(energy[NORMAL] - low, 0) ** 2) + np.mean(np.maximum(high - energy[OUTLYING], 0) ** 2)


def make(name):
    return VirtualOutliers(nn.Linear(5, 3)) if name == "virtual_outliers" else LOSSES[name]()


def test_energy_hinge():
    batch = draw()
    expected = hinge(-logsumexp(array(batch.logits), 1), -4, -1)
    assert EnergyHinge(margins=(-4, -1))(batch, LABELS).item() == pytest.approx(expected, rel=1e-5)


def test_margins_are_the_starting_models_quantiles_and_then_stay():
    first, later, loss = draw(), draw(), EnergyHinge(quantiles=(0.2, 0.9))
    loss(first, LABELS)
    energy = -logsumexp(array(first.logits), 1)
    margins = np.quantile(energy[NORMAL], 0.2), np.quantile(energy[OUTLYING], 0.9)
    assert loss(later, LABELS).item() == pytest.approx(hinge(-logsumexp(array(later.logits), 1), *margins), rel=1e-5)


@pytest.mark.parametrize("space", ["logits", "features"])
@pytest.mark.parametrize("clamp", [True, False])
def test_semantic_hinge_follows_the_centres(space, clamp):
    first, later, loss = draw(), draw(), SemanticHinge(margins=(-3, -1), space=space, clamp=clamp, momentum=0.7)
    loss.fit(first, LABELS)
    points = array(getattr(later, space))
    similarity = cosines(points, 0.7 * means(array(getattr(first, space))) + 0.3 * means(points))
    energy = -logsumexp(array(later.logits) * (similarity.clip(0) if clamp else similarity), 1)
    assert loss(later, LABELS).item() == pytest.approx(hinge(energy, -3, -1), rel=1e-5)


def test_multi_layer_hinge():
    batch = draw()
    logits = array(batch.logits)
    semantic = -logsumexp(logits * cosines(logits, means(logits)).clip(0), 1)
    layers = [-logsumexp(array(layer), 1) for layer in batch.layers]
    earlier = np.mean([(energy - energy[NORMAL].mean()) / energy[NORMAL].std() for energy in layers], 0)
    expected = hinge(semantic + 0.5 * semantic[NORMAL].std(ddof=1) * earlier, -3, -1)
    loss = SemanticHinge(margins=(-3, -1), layers=2, layer_weight=0.5)
    assert loss(batch, LABELS).item() == pytest.approx(expected, rel=1e-4)


def test_ii_loss():
    batch = draw()
    points = array(batch.logits) / np.linalg.norm(array(batch.logits), axis=1, keepdims=True)
    centres = means(points)
    spread = np.mean([np.sum((p - centres[y]) ** 2) for p, y in zip(points, LABELS, strict=True) if y >= 0])
    gap = min(np.sum((a - b) ** 2) for a, b in itertools.combinations(centres, 2))
    assert IILoss()(batch, LABELS).item() == pytest.approx(spread - gap, rel=1e-5)


def test_cluster_focal_loss():
    batch = draw()
    points = array(batch.features)
    own = softmax(4 * cosines(points, means(points)), 1)[NORMAL, LABELS.numpy()[NORMAL]]
    loss = ClusterFocalLoss("features", scale=4, gamma=1.5, alpha=0.25)
    assert loss(batch, LABELS).item() == pytest.approx(np.mean(-0.25 * (1 - own) ** 1.5 * np.log(own)), rel=1e-5)


def test_outlier_exposure():
    batch = draw()
    expected = nn.functional.cross_entropy(batch.logits[LABELS == UNKNOWN], torch.full((12, 3), 1 / 3))
    torch.testing.assert_close(OutlierExposure()(batch, LABELS), expected)


def test_logit_norm():
    batch = draw()
    scaled = array(batch.logits) / np.linalg.norm(array(batch.logits), axis=1, keepdims=True) / 0.04
    expected = -log_softmax(scaled, 1)[NORMAL, LABELS.numpy()[NORMAL]].mean()
    assert LogitNorm()(batch, LABELS).item() == pytest.approx(expected, rel=1e-5)


def test_virtual_outliers_come_from_the_tails_of_the_class_gaussians():
    labels, mixing = torch.arange(6000) % 3, torch.randn(5, 5) + 3 * torch.eye(5)
    centres = 500 * torch.eye(3, 5)
    loss = VirtualOutliers(nn.Linear(5, 3), count=100, candidates=10_000)
    loss.fit(Evidence(centres[labels] + torch.randn(6000, 5) @ mixing, torch.randn(6000, 3)), labels)
    distances, nearest = torch.cdist(loss.synthesise() @ mixing.inverse(), centres @ mixing.inverse()).min(1)
    assert distances.min().item() ** 2 == pytest.approx(chi2.ppf(0.99, 5), rel=0.12)
    assert nearest.unique().tolist() == [0, 1, 2]


def test_virtual_outliers_is_a_logistic_loss_on_the_energy(monkeypatch):
    batch, head, virtual = draw(), nn.Linear(5, 3), torch.randn(7, 5)
    loss = VirtualOutliers(head)
    monkeypatch.setattr(loss, "synthesise", lambda: virtual)
    real, made = -logsumexp(array(batch.logits), 1)[NORMAL], -logsumexp(array(head(virtual)), 1)
    typical = np.quantile(real, 0.5, method="lower")
    expected = np.logaddexp(0, real - typical).mean() + np.logaddexp(0, typical - made).mean()
    assert loss(batch, LABELS).item() == pytest.approx(expected, rel=1e-5)
    assert len(list(loss.parameters())) == 2


@pytest.mark.parametrize("name", LOSSES)
def test_pixels_count_as_rows_and_void_ones_not_at_all(name):
    batch, values = draw(), []
    maps = batch.map(lambda rows: rows.view(2, 4, 6, -1).permute(0, 3, 1, 2))
    spoilt = batch.map(lambda rows: rows.where(LABELS[:, None] != VOID, torch.nan))
    for evidence, labels in [(batch, LABELS), (maps, LABELS.view(2, 4, 6)), (spoilt, LABELS)]:
        torch.manual_seed(0)
        values.append(make(name)(evidence, labels).item())
    assert values == pytest.approx([values[0]] * 3, rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("label", [0, UNKNOWN, VOID])
def test_a_batch_of_one_kind_has_finite_gradients(name, label):
    loss, batch = make(name), draw().map(lambda rows: rows.half().requires_grad_())
    loss.fit(draw(), LABELS)
    value = loss(batch, torch.full_like(LABELS, label))
    value.backward()
    assert value.isfinite() and batch.logits.grad.isfinite().all()


@pytest.mark.parametrize("name", ["energy_hinge", "semantic_hinge", "cluster_focal", "virtual_outliers"])
def test_state_is_saved_and_stands_still_in_evaluation(name):
    used, fresh = make(name), make(name)
    used(draw(), LABELS)
    fresh.load_state_dict(used.state_dict())
    fresh.eval()(draw(), LABELS)
    torch.testing.assert_close(fresh.state_dict(), used.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: EnergyHinge(margins=(-5, -23)), "lower one first"),
        (lambda: EnergyHinge(quantiles=(5, 95)), "from 0 to 1"),
        (lambda: EnergyHinge()(draw(), LABELS.clamp_min(0)), "No outliers"),
        (lambda: IILoss()(draw(), LABELS[:5]), "do not match"),
        (lambda: IILoss("logit"), "did you mean 'logits'"),
        (lambda: LogitNorm()(draw(), LABELS.where(LABELS != VOID, 255)), "Label 255"),
        (lambda: EnergyHinge()(draw(), LABELS.where(LABELS != VOID, -100)), "Label -100"),
        (lambda: SemanticHinge(layers=3)(draw(), LABELS), "shows 2 layers"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()
