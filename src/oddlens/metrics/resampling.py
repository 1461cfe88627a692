"""Metrics of any mix of frames, from a short sketch of each: bootstrap intervals, and results by condition.

Pixels of one photo rise and fall together, so it is photos that are resampled.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from oddlens.metrics.ood import Curve

SKETCH_POINTS = 256
REPLICATES = 1000
_BINS = 512
_REPLICATES_AT_ONCE = 50


class Sketch(NamedTuple):
    """Stands for `size` scores, by their values at `sketch_ranks(size)`."""

    values: np.ndarray
    size: int


class _Points(NamedTuple):
    frames: np.ndarray
    values: np.ndarray
    weights: np.ndarray


@lru_cache(maxsize=64)
def sketch_ranks(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ranks in sorted scores, and how many scores each stands for. The tails, which decide AP and FPR95, get most."""
    if count <= SKETCH_POINTS:
        return np.arange(count), np.ones(count)
    shares = expit(np.log(count) * np.sinh(np.linspace(-2, 2, SKETCH_POINTS - 1)) / np.sinh(2))
    edges = np.unique([0, *np.rint(shares * count).astype(np.int64), count])
    return (edges[:-1] + edges[1:] - 1) // 2, np.diff(edges).astype(np.float64)


class FrameCounts:
    """Each frame's normals and unknowns, binned at shared thresholds."""

    def __init__(self, normal: Sequence[Sketch], unknown: Sequence[Sketch]) -> None:
        normals, unknowns = _points(normal), _points(unknown)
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
            self._binned(points, len(normal))
            for points in (normals, normals._replace(weights=normals.weights * tied), unknowns)
        )

    def _binned(self, points: _Points, frames: int) -> sparse.csr_array:
        """Columns go from the highest bin down. The last one holds the normals under every unknown."""
        columns = len(self.thresholds) - np.searchsorted(self.thresholds, points.values, "right")
        return sparse.csr_array((points.weights, (points.frames, columns)), (frames, len(self.thresholds) + 1))

    def measure(self, repeats: np.ndarray) -> dict[str, np.ndarray]:
        """Metrics for each row of `repeats [R, frames]`. They are NaN where normals or unknowns are lacking."""
        normal, tied, unknown = (repeats @ counts for counts in (self.normal, self.tied, self.unknown))
        curve = Curve(self.thresholds, unknown, tied, normal.cumsum(-1) - tied, normal.sum(-1))
        with np.errstate(invalid="ignore", divide="ignore"):
            found = {"auroc": curve.auroc(), "ap": curve.ap(), "fpr95": curve.fpr_at(0.95), "fpr98": curve.fpr_at(0.98)}
        defined = (curve.normals > 0) & (curve.caught[:, -1] > 0)
        return {name: np.where(defined, values, np.nan) for name, values in found.items()}

    def intervals(self, exact: dict[str, float], groups: np.ndarray) -> dict[str, tuple[float, float]]:
        """95% percentile intervals, moved from the sketches' figure to the `exact` one.

        Frames are drawn with replacement within each of the `groups [frames]`. The draws are the same on every run.
        """
        random = np.random.default_rng(0)
        draws = []
        for _ in range(REPLICATES // _REPLICATES_AT_ONCE):
            repeats = np.empty((_REPLICATES_AT_ONCE, len(groups)))
            for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
                picks = random.integers(len(members), size=(_REPLICATES_AT_ONCE, len(members)))
                repeats[:, members] = [np.bincount(row, minlength=len(members)) for row in picks]
            draws.append(self.measure(repeats))
        intervals = {}
        for name, centre in self.measure(np.ones((1, len(groups)))).items():
            limits = np.nanquantile(np.concatenate([draw[name] for draw in draws]), [0.025, 0.975])
            low, high = np.clip(limits + exact[name] - centre, 0, 1).tolist()
            intervals[name] = (low, high)
        return intervals


def _points(sketches: Sequence[Sketch]) -> _Points:
    frames = np.repeat(np.arange(len(sketches)), [len(sketch.values) for sketch in sketches])
    weights = np.concatenate([sketch_ranks(sketch.size)[1] for sketch in sketches])
    return _Points(frames, np.concatenate([sketch.values for sketch in sketches]), weights)
