import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from oddlens.errors import InputError
from oddlens.metrics import StreamingMetrics, ood_metrics

SMALL = 1 << 16


def streamed(scores, is_ood, batches=1, capacity=1 << 20):
    stream = StreamingMetrics(capacity)
    for part in zip(np.array_split(scores, batches), np.array_split(is_ood, batches), strict=True):
        stream.update(*part)
        stream.flush()
    return stream


def streaming_metrics(scores, is_ood):
    return streamed(np.asarray(scores), np.asarray(is_ood), batches=2).compute()


def sklearn_fpr(is_positive, scores, tpr):
    false, true, _ = roc_curve(is_positive, scores, drop_intermediate=False)
    return false[np.argmax(true >= tpr - 1e-12)]


both = pytest.mark.parametrize("measure", [ood_metrics, streaming_metrics])
values = st.integers(-3, 3).map(float) | st.floats(-(2.0**100), 2.0**100, width=32)
sides = st.lists(values, min_size=1, max_size=40)


@both
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(normal=sides, unknown=sides, tpr=st.integers(1, 100))
def test_metrics_equal_scikit_learns(measure, normal, unknown, tpr):
    scores = np.array(normal + unknown, np.float32)
    is_ood = np.arange(len(scores)) >= len(normal)
    found = measure(scores, is_ood)
    assert found.auroc == pytest.approx(roc_auc_score(is_ood, scores))
    assert found.ap == pytest.approx(average_precision_score(is_ood, scores))
    assert found.fpr95 == pytest.approx(sklearn_fpr(is_ood, scores, 0.95))
    assert found.fpr_at(tpr / 100) == pytest.approx(sklearn_fpr(is_ood, scores, tpr / 100))
    assert found.fpr_at(tpr / 100, normal_positive=True) == pytest.approx(sklearn_fpr(~is_ood, -scores, tpr / 100))
    precision, recall, _ = precision_recall_curve(is_ood, scores)
    assert found.best_f1()[0] == pytest.approx((2 * precision * recall / (precision + recall + 1e-30)).max())
    assert found.auroc_error == found.ap_error == 0


@both
def test_means_and_counts(measure):
    found = measure([1.0, 2.0, 6.0, 10.0], [0, 0, 0, 1])
    assert (found.normal_mean, found.unknown_mean, found.normal_count, found.unknown_count) == (3, 10, 3, 1)


@both
@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float32), (1e-6, np.float32), (1e6, np.float64), (1, np.float16)])
def test_large_or_crowded_scores(measure, scale, dtype):
    assert measure((np.array([98, 99, 100, 101]) * scale).astype(dtype), [0, 0, 1, 1]).auroc == 1


@both
def test_ties(measure):
    found = measure(np.ones(100), np.arange(100) == 7)
    assert (found.auroc, found.ap, found.fpr95) == (0.5, 0.01, 1)
    assert measure([0.0, -0.0], [0, 1]).auroc == 0.5


@both
def test_two_fpr95s(measure):
    found = measure([*range(1, 101), *[80.5] * 10, *[200] * 10], np.arange(120) >= 100)
    assert (found.fpr95, found.fpr95_normal_positive) == (0.2, 0.5)


@both
@pytest.mark.parametrize(
    ("scores", "is_ood", "cause"),
    [
        ([0.0, np.nan], [0, 1], "NaN"),
        ([-np.inf, 0.0], [0, 1], "infinite"),
        ([0.0, 1.0], [0, 0], "Everything is normal"),
        ([0.0, 1.0], [1, 1], "Everything is unknown"),
        ([], [], "void"),
        ([0.0, 1.0, 2.0], [0, 1, 255], "other than 0 and 1"),
        ([0.0, 1.0, 2.0], [0, 1], "one label a score"),
    ],
)
def test_undefined_metrics_name_the_cause(measure, scores, is_ood, cause):
    with pytest.raises(InputError, match=cause):
        measure(scores, is_ood)


def test_tensors_of_any_shape_and_type_are_left_unchanged():
    scores = torch.tensor([[3.0, 1.0], [2.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    assert ood_metrics(scores, torch.tensor([[1, 0], [1, 0]])).auroc == 1
    assert scores.tolist() == [[3, 1], [2, 0]]


def test_a_batch_with_no_anomaly_changes_nothing():
    stream = StreamingMetrics()
    stream.update([0.8, 0.9], [0, 0])
    stream.update([1.1, 1.2], [1, 1])
    assert stream.compute().auroc == 1


def test_repeating_a_frame_keeps_the_result_and_the_state():
    frame, is_ood = torch.rand(64 * 64, generator=torch.manual_seed(0)).split(4000)
    few, many = StreamingMetrics(), StreamingMetrics()
    for stream, repeats in ((few, 10), (many, 10_000)):
        for _ in range(repeats):
            stream.add(frame, is_ood)
    assert many.compute().auroc == pytest.approx(few.compute().auroc, abs=1e-12)
    assert len(pickle.dumps(many)) < 1.01 * len(pickle.dumps(few))


SHAPES = {
    "plain": lambda x: x,
    "tiny": lambda x: x * 1e-20,
    "far from zero": lambda x: 1000 + x,
    "heavy tails": lambda x: np.sinh(8 * x),
    "saturating": lambda x: 1 / (1 + np.exp(-10 - 4 * x)),
}


def sample(shape, seed):
    random = np.random.default_rng(seed)
    is_ood = random.random(300_000) < 0.1
    return SHAPES[shape](random.normal(1.5 * is_ood)).astype(np.float32), is_ood


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("flip", [False, True])
def test_a_full_stream_stays_within_its_bound(shape, flip):
    scores, is_ood = sample(shape, 0)
    stream = streamed(scores, is_ood, batches=3, capacity=SMALL)
    found = stream.compute(normal_positive=flip)
    exact = ood_metrics(-scores, ~is_ood) if flip else ood_metrics(scores, is_ood)
    assert stream.bins <= SMALL
    for name in ("auroc", "ap", "fpr95"):
        assert abs(getattr(found, name) - getattr(exact, name)) <= getattr(found, f"{name}_error") + 1e-12
    assert found.auroc_error < 1e-4
    assert abs(found.ap - exact.ap) < 1e-4


@settings(derandomize=True, max_examples=8, deadline=None, database=None)
@given(shape=st.sampled_from(list(SHAPES)), seed=st.integers(0, 99), cuts=st.lists(st.integers(0, 300_000), max_size=3))
def test_order_batching_and_sharding_change_nothing(shape, seed, cuts):
    scores, is_ood = sample(shape, seed)
    whole = streamed(scores, is_ood, capacity=SMALL).compute()
    merged = StreamingMetrics(SMALL)
    for shard in np.split(np.argsort(np.abs(scores - np.median(scores))), sorted(cuts)):
        merged.merge(streamed(scores[shard], is_ood[shard], batches=2, capacity=SMALL))
    found = merged.compute()
    assert (found.auroc, found.ap, found.fpr95, found.ap_error) == (whole.auroc, whole.ap, whole.fpr95, whole.ap_error)


def test_float64_scores_that_tie_in_float32_widen_the_bound():
    found = streaming_metrics([1.0, 1 + 1e-12], [0, 1])
    assert found.auroc + found.auroc_error == 1
