"""How well scores tell unknown from normal. Unknown is the positive class, and every figure is a fraction."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from oddlens.errors import InputError


@dataclass(frozen=True)
class Curve:
    """One step for each threshold at which unknowns are caught, from the highest down.

    `unknowns` and `tied` count the unknowns and normals at the threshold, and `above` the normals over it.
    Leading axes hold several curves at once.
    """

    thresholds: np.ndarray
    unknowns: np.ndarray
    tied: np.ndarray
    above: np.ndarray
    normals: Any

    @cached_property
    def caught(self) -> np.ndarray:
        return self.unknowns.cumsum(-1)

    @cached_property
    def flagged(self) -> np.ndarray:
        return self.above + self.tied

    @cached_property
    def precision(self) -> np.ndarray:
        return self.caught / np.maximum(self.caught + self.flagged, 1e-12)

    def mean_over_unknowns(self, values: np.ndarray) -> Any:
        return np.einsum("...i,...i", self.unknowns, values) / self.caught[..., -1]

    def auroc(self) -> Any:
        return 1 - self.mean_over_unknowns(self.above + self.tied / 2) / self.normals

    def ap(self) -> Any:
        return self.mean_over_unknowns(self.precision)

    def step_at(self, tpr: float) -> np.ndarray:
        """The first step that catches a share `tpr` of the unknowns."""
        return (self.caught >= _at_least(tpr, self.caught[..., -1:])).argmax(-1, keepdims=True)

    def fpr_at(self, tpr: float) -> Any:
        return np.take_along_axis(self.flagged, self.step_at(tpr), -1)[..., 0] / self.normals


def _at_least(share: float, count: Any) -> Any:
    if not 0 < share <= 1:
        raise InputError(f"A true positive rate of {share} is not a fraction: give one in (0, 1], such as 0.95.")
    # 0.07 * 100 is a little over 7 in floating point.
    return share * count * (1 - 1e-14)


@dataclass(frozen=True)
class OodMetrics:
    """`ap` is the step sum, as in scikit-learn. The `_error` fields bound the distance from the exact figure."""

    auroc: float
    ap: float
    fpr95: float
    fpr98: float
    fpr95_normal_positive: float
    normal_mean: float
    unknown_mean: float
    normal_count: int
    unknown_count: int
    curve: Curve = field(repr=False, compare=False)
    auroc_error: float = 0.0
    ap_error: float = 0.0
    fpr95_error: float = 0.0

    @classmethod
    def of(cls, curve: Curve, normal_sum: float, unknown_sum: float) -> "OodMetrics":
        normals, unknowns = int(curve.normals), int(curve.caught[-1])
        rates = float(curve.fpr_at(0.95)), float(curve.fpr_at(0.98)), _unknowns_accepted(curve, 0.95)
        means = normal_sum / normals, unknown_sum / unknowns
        return cls(float(curve.auroc()), float(curve.ap()), *rates, *means, normals, unknowns, curve)

    def fpr_at(self, tpr: float, *, normal_positive: bool = False) -> float:
        """The share of normals flagged when `tpr` of the unknowns are caught.

        With `normal_positive`, the share of unknowns accepted when `tpr` of the normals are accepted.
        """
        return _unknowns_accepted(self.curve, tpr) if normal_positive else float(self.curve.fpr_at(tpr))

    def best_f1(self) -> tuple[float, float]:
        """The highest F1, and the threshold that gives it when scores at or over it are flagged."""
        curve = self.curve
        f1 = 2 * curve.caught / (curve.caught + curve.flagged + self.unknown_count)
        return float(f1.max()), float(curve.thresholds[f1.argmax()])


def _unknowns_accepted(curve: Curve, tpr: float) -> float:
    # An unknown is accepted as long as too few normals lie below it.
    refused = np.searchsorted(curve.flagged, curve.normals - math.ceil(_at_least(tpr, curve.normals)), "right")
    return float(curve.unknowns[refused:].sum() / curve.caught[-1])


def ood_metrics(scores: Any, is_ood: Any) -> OodMetrics:
    """Exact metrics for arrays or tensors of one shape. Larger scores are more unusual. Drop void pixels first."""
    values, is_unknown = flat_pair(scores, is_ood)
    flat = values.cpu().numpy()
    unknown = np.sort(flat.compress(is_unknown.cpu().numpy()))
    normals = len(flat) - len(unknown)
    require_both(normals, len(unknown))
    # Sorting bare values is many times faster than an argsort, and only the unknowns' places are needed.
    ranked = np.sort(flat)
    require_finite(ranked)
    thresholds, counts = run_lengths(unknown)
    below = _count_below(ranked, thresholds)
    through = below + counts
    shared = np.flatnonzero(ranked.take(through, mode="clip") == thresholds)
    through[shared] = np.searchsorted(ranked, thresholds[shared], "right")
    above = len(ranked) - through - (len(unknown) - counts.cumsum())
    curve = Curve(thresholds[::-1], counts[::-1], (through - below - counts)[::-1], above[::-1], normals)
    unknown_sum = float(unknown.sum(dtype=np.float64))
    normal_sum = float(ranked.sum(dtype=np.float64)) - unknown_sum
    return OodMetrics.of(curve, normal_sum, unknown_sum)


def _count_below(ranked: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """`searchsorted` for ascending thresholds, a block at a time, so that each search stays in the cache."""
    block = 2048
    edges = [*ranked.searchsorted(thresholds[::block]).tolist(), len(ranked)]
    parts = zip(pairwise(edges), range(0, len(thresholds), block), strict=True)
    return np.concatenate([low + ranked[low:high].searchsorted(thresholds[n : n + block]) for (low, high), n in parts])


def flat_pair(scores: Any, is_ood: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat scores of at least float32 precision, and flat booleans."""
    values, labels = (
        item.detach() if torch.is_tensor(item) else torch.from_numpy(np.require(item, requirements=("C", "W")))
        for item in (scores, is_ood)
    )
    if values.shape != labels.shape:
        raise InputError(
            f"Scores {tuple(values.shape)} and labels {tuple(labels.shape)} differ: give one label a score."
        )
    if labels.dtype != torch.bool:
        if (labels != labels.bool()).any():
            raise InputError("is_ood holds values other than 0 and 1: drop void pixels, and mark unknowns with 1.")
        labels = labels.bool()
    if values.dtype != torch.float64:
        values = values.float() if values.is_floating_point() else values.double()
    return values.flatten(), labels.flatten()


def run_lengths(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a sorted array, and how often each occurs."""
    starts = run_starts(ordered)
    return ordered[starts], np.diff(starts, append=len(ordered))


def run_starts(ordered: np.ndarray) -> np.ndarray:
    new = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=new[1:])
    return np.flatnonzero(new)


def require_both(normals: int, unknowns: int) -> None:
    if not normals and not unknowns:
        raise InputError("There are no scores to rank (is everything void?): give normal and unknown examples.")
    if not normals or not unknowns:
        lacking, present = ("unknown", "normal") if normals else ("normal", "unknown")
        raise InputError(f"Everything is {present}, so OOD metrics are undefined: add {lacking} examples.")


def require_finite(ordered: np.ndarray) -> None:
    if len(ordered) and not np.isfinite(ordered[[0, -1]]).all():
        raise InputError("Some scores are NaN or infinite, so they cannot be ranked: check the model and the score.")
