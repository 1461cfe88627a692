"""Metrics of any mix of frames, from a short sketch of each: bootstrap intervals, and results by condition.

Pixels of one photo rise and fall together, so it is photos that are resampled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from oddlens.metrics.ood import Curve

MEASURES = ("auroc", "ap", "fpr95", "fpr98")
SKETCH_POINTS = 256
REPLICATES = 1000
_BINS = 512
_REPLICATES_AT_ONCE = 50


class Points(NamedTuple):
    """Scores, each with the number of its frame, and how many of that frame's scores it stands for."""

    frames: np.ndarray
    values: np.ndarray
    weights: np.ndarray


def sketch_ranks(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ranks in sorted scores, and how many scores each stands for. The tails, which decide AP and FPR95, get most."""
    if count <= SKETCH_POINTS:
        return np.arange(count), np.ones(count, np.int32)
    shares = expit(np.log(count) * np.sinh(np.linspace(-2, 2, SKETCH_POINTS - 1)) / np.sinh(2))
    edges = np.unique([0, *np.rint(shares * count).astype(np.int64), count])
    return (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges).astype(np.int32)


class FrameCounts:
    """The normals and unknowns of each of `frames` frames, binned at shared thresholds."""

    def __init__(self, normals: Points, unknowns: Points, frames: int) -> None:
        self.thresholds = np.unique(unknowns.values)
        # A normal outranks the unknowns of lower bins, and ties with those of its own unless it is known to be higher.
        tied = np.isin(normals.values, self.thresholds)
        if len(self.thresholds) > _BINS:
            tied = normals.values <= self.thresholds[-1]
            shares = np.arange(_BINS) / _BINS
            self.thresholds = np.unique(
                np.quantile(unknowns.values, shares, weights=unknowns.weights, method="inverted_cdf")
            )
        self.normal, self.tied, self.unknown = (
            self._binned(points, frames)
            for points in (normals, normals._replace(weights=normals.weights * tied), unknowns)
        )

    def _binned(self, points: Points, frames: int) -> sparse.csr_array:
        """Columns go from the highest bin down. The last one holds the normals under every unknown."""
        columns = len(self.thresholds) - np.searchsorted(self.thresholds, points.values, "right")
        shape = (frames, len(self.thresholds) + 1)
        return sparse.csr_array((points.weights.astype(np.float64), (points.frames, columns)), shape)

    def measure(self, repeats: np.ndarray) -> np.ndarray:
        """`[R, MEASURES]` for `repeats [R, frames]`. They are NaN where normals or unknowns are lacking."""
        normal, tied, unknown = (repeats @ counts for counts in (self.normal, self.tied, self.unknown))
        curve = Curve(self.thresholds, unknown, tied, normal.cumsum(-1) - tied, normal.sum(-1))
        with np.errstate(invalid="ignore", divide="ignore"):
            found = np.stack([curve.auroc(), curve.ap(), curve.fpr_at(0.95), curve.fpr_at(0.98)], 1)
        return np.where(((curve.normals > 0) & (curve.caught[:, -1] > 0))[:, None], found, np.nan)


def bootstrap(counts: Sequence[FrameCounts], group_sizes: Sequence[int]) -> np.ndarray:
    """`[counts, REPLICATES, MEASURES]`: how far each metric moves when the frames are drawn again.

    Frames are drawn with replacement within consecutive groups. The draws are the same for all `counts`, on every run.
    """
    random = np.random.default_rng(0)
    draws = []
    for _ in range(REPLICATES // _REPLICATES_AT_ONCE):
        picks = [random.integers(size, size=(_REPLICATES_AT_ONCE, size)) for size in group_sizes]
        repeats = np.hstack([[np.bincount(row, minlength=len(row)) for row in group] for group in picks])
        repeats = np.asfortranarray(repeats, np.float64)  # SciPy multiplies by the transpose
        draws.append([each.measure(repeats) for each in counts])
    centres = [each.measure(np.ones((1, sum(group_sizes)))) for each in counts]
    return np.concatenate(draws, 1) - centres


def interval(value: float, moves: np.ndarray) -> tuple[float, float]:
    """The 95% percentile interval, from a metric's exact `value` and its `bootstrap` moves."""
    low, high = np.clip(value + np.nanquantile(moves, [0.025, 0.975]), 0, 1).tolist()
    return low, high
