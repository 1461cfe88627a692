import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.metrics import accuracy_score, jaccard_score

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID
from oddlens.metrics import ood_metrics
from oddlens.metrics.calibration import Reliability
from oddlens.metrics.collapse import neural_collapse
from oddlens.metrics.confusion import accuracy, confusion_matrix, mean_iou
from oddlens.metrics.detection import mean_average_precision
from oddlens.metrics.objects import ObjectMatches, match_objects
from oddlens.metrics.resampling import MEASURES, FrameCounts, Points, bootstrap, interval, sketch_ranks


def test_iou_and_accuracy_equal_scikit_learns():
    random = torch.manual_seed(0)
    labels, prediction = torch.randint(-2, 4, (500,), generator=random), torch.randint(5, (500,), generator=random)
    matrix = confusion_matrix(prediction, labels, 5)
    known = labels[labels >= 0], prediction[labels >= 0]
    assert accuracy(matrix) == pytest.approx(accuracy_score(*known))
    assert mean_iou(matrix) == pytest.approx(jaccard_score(*known, labels=range(4), average="macro"))


def test_map_of_a_hit_a_false_box_and_an_ignored_object():
    boxes = np.array([[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]], float)
    truth = {"boxes": boxes[[0, 2]], "labels": np.array([0, 0]), "ignored": np.array([False, True])}
    found = {"boxes": boxes, "labels": np.zeros(3, int), "scores": np.array([0.6, 0.7, 0.9])}
    assert mean_average_precision([found], [truth]) == pytest.approx({"map": 0.5, "map50": 0.5})
    nothing = {key: value[:0] for key, value in found.items()}
    assert mean_average_precision([nothing], [truth])["map50"] == 0


def test_ece_equals_a_plain_loop_and_adds_up():
    random = torch.manual_seed(0)
    probabilities = (3 * torch.randn(4, 5, 9, 9, generator=random)).softmax(1)
    labels = torch.randint(-2, 5, (4, 9, 9), generator=random)
    confidence, answer = (tensor[labels >= 0] for tensor in probabilities.max(1))
    gaps = confidence - (answer == labels[labels >= 0]).float()
    expected = sum(gaps[(confidence > n / 15) & (confidence <= (n + 1) / 15)].sum().abs() for n in range(15)) / len(
        gaps
    )
    halves = Reliability.of(probabilities[:1], labels[:1]) + Reliability.of(probabilities[1:], labels[1:])
    assert halves.ece == pytest.approx(float(expected), abs=1e-5)


def test_collapse_is_zero_on_a_simplex_and_grows_with_noise():
    corners = 3 * (torch.eye(4) - 0.25)
    labels = torch.arange(4000) % 4
    collapsed = neural_collapse(corners[labels], corners[labels] @ corners.T, labels)
    assert max(vars(collapsed).values()) < 1e-6
    noisy = corners[labels] + 0.6 * torch.randn(4000, 4, generator=torch.manual_seed(0))
    found = neural_collapse(noisy, noisy @ corners.roll(1, 0).T, labels)
    # S_W is 0.36 I, and S_B is 9/4 on three axes.
    assert found.nc1 == pytest.approx(3 * 0.36 / 2.25 / 4, rel=0.05)
    assert found.nc3 == pytest.approx(2 + 2 / 3, rel=0.02)
    assert found.nc4 == 1


def plain_matches(flagged, labels):
    def objects(mask, least):
        numbers, count = ndimage.label(mask, np.ones((3, 3)))
        return [numbers == n for n in range(1, count + 1) if (numbers == n).sum() >= least]

    true = objects(labels == UNKNOWN, 10)
    any_true = np.any(true, 0)
    predicted = [p & ((labels == 0) | any_true) for p in objects(flagged & (labels != VOID), 50)]
    siou = []
    for g in true:
        union = np.any([g & False, *(p for p in predicted if (p & g).any())], 0)
        siou.append((g & union).sum() / ((g | union).sum() - (union & any_true & ~g).sum()))
    return siou, [(p & any_true).sum() / p.sum() for p in predicted]


@pytest.mark.parametrize("seed", range(5))
def test_object_metrics_equal_the_definition(seed):
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, 80, 120)), (0, 2, 2))
    labels = np.select([fields[0] > 0.15, fields[1] > 0.2], [UNKNOWN, VOID], 0)
    flagged = fields[0] + fields[2] > 0.1
    found, (siou, ppv) = match_objects(flagged, labels, "obstacle"), plain_matches(flagged, labels)
    assert found.siou == pytest.approx(siou)
    assert found.ppv == pytest.approx(ppv)


def test_mean_f1():
    # At 0.25 to 0.5: TP 1, FN 1, FP 1. At 0.55 to 0.75: TP 0.
    assert ObjectMatches((0.5, 0.1), (0.9, 0.2)).summary()["mean_f1"] == pytest.approx(6 * 0.5 / 11)
    assert ObjectMatches((0.0,), ()).summary() == {"siou": 0, "ppv": 0, "mean_f1": 0}
    with pytest.raises(InputError, match="No true object"):
        ObjectMatches().summary()


def sketched(frames):
    ranks, weights = sketch_ranks(len(frames[0]))
    parts = (Points(np.full(len(ranks), n), np.sort(own)[ranks], weights) for n, own in enumerate(frames))
    return Points(*map(np.concatenate, zip(*parts, strict=True)))


def pooled(normal, unknown):
    normal, unknown = np.concatenate(normal), np.concatenate(unknown)
    return ood_metrics(np.append(normal, unknown), np.arange(len(normal) + len(unknown)) >= len(normal))


@pytest.mark.parametrize(("normals", "unknowns"), [(5000, 400), (3, 2)])
def test_intervals_match_a_bootstrap_of_whole_frames(normals, unknowns):
    random = np.random.default_rng(1)
    normal = [random.normal(random.normal(0, 0.4), 1, normals) for _ in range(15)]
    unknown = [random.normal(random.normal(2, 0.8), 1, unknowns) for _ in range(15)]
    counts, exact = FrameCounts(sketched(normal), sketched(unknown), 15), pooled(normal, unknown)
    picks = random.integers(15, size=(400, 15))
    plain = [pooled([normal[i] for i in row], [unknown[i] for i in row]) for row in picks]
    quick = counts.measure(np.array([np.bincount(row, minlength=15) for row in picks]))
    (moves,) = bootstrap([counts], [15])
    for column, name in enumerate(MEASURES):
        limits = interval(getattr(exact, name), moves[:, column])
        values = [getattr(metrics, name) for metrics in plain]
        assert np.abs(quick[:, column] - values).mean() < 0.01
        assert limits == pytest.approx(np.quantile(values, [0.025, 0.975]), abs=0.06)
