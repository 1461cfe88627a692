"""From the record of a pass to its figures: the contents of results.json, and what the report draws."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from oddlens.errors import InputError
from oddlens.evaluation.gallery import View
from oddlens.evaluation.geometry import Geometry
from oddlens.evaluation.protocol import Protocol
from oddlens.evaluation.record import Record
from oddlens.evidence import UNKNOWN
from oddlens.metrics import OodMetrics, StreamingMetrics
from oddlens.metrics.calibration import Reliability
from oddlens.metrics.resampling import MEASURES, FrameCounts, Points, bootstrap, interval

CONDITIONS = ("low_light", "high_light", "low_contrast", "high_contrast")
_AVERAGED = (*MEASURES, "fpr95_normal_positive", "ap_normal_positive", "normal_mean", "unknown_mean")
_OF_ONE_SET = ("normal_count", "unknown_count", "auroc_error", "ap_error", "fpr95_error")
_HISTOGRAM_BINS = 60


class Curves(NamedTuple):
    """A few hundred points of the ROC and precision-recall curves."""

    fpr: np.ndarray
    tpr: np.ndarray
    precision: np.ndarray


class Histogram(NamedTuple):
    """The share of the normals, and of each set's unknowns, between `edges`. The outer bins hold the tails."""

    edges: np.ndarray
    normal: np.ndarray
    unknown: dict[str, np.ndarray]


@dataclass
class Evaluation:
    """`results` is what results.json holds. The rest is what the report draws."""

    results: dict[str, Any]
    curves: dict[str, dict[str, Curves]] = field(default_factory=dict, repr=False)  # by set, then by score
    histograms: dict[str, Histogram] = field(default_factory=dict, repr=False)
    reliability: dict[str, Reliability] = field(default_factory=dict, repr=False)
    geometry: Geometry | None = field(default=None, repr=False)
    scenes: list[View] = field(default_factory=list, repr=False)
    misses: list[View] = field(default_factory=list, repr=False)
    false_alarms: list[View] = field(default_factory=list, repr=False)

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        return self.results["scores"]


def ranked_sets(protocol: Protocol, record: Record) -> dict[str, int]:
    """The name and place of each set that has unknowns to rank."""
    sets, what = protocol.sets, "detections" if protocol.level == "boxes" else protocol.level
    if not record.tallies[0].frames_with(0):
        raise InputError(
            f"{sets[0].name} has no normal {what}, so OOD metrics are undefined: add some, or check its labels."
        )
    places = [place for place, tally in enumerate(record.tallies) if tally.frames_with(1)]
    for place in range(1, len(sets)) if len(sets) > 1 else [0]:
        if place not in places:
            fix = "leave it out" if place else "add a set with --unknown, or a class with --hold-out"
            raise InputError(f"{sets[place].name} has no unknown {what}, so OOD metrics are undefined: {fix}.")
    return {sets[place].name: place for place in places}


def rank_scores(protocol: Protocol, record: Record, places: Mapping[str, int], into: Evaluation) -> None:
    """Fills in each score's metrics, on each set and as their mean, and its curves and histogram."""
    sizes, data = list(map(len, protocol.sets)), record.tallies[0]
    conditions = {name: _conditions(record.looks, sizes, place) for name, place in places.items()}
    # One frame says nothing about the spread between frames.
    resampled = min(data.frames_with(0), *(record.tallies[place].frames_with(1) for place in places.values())) > 1
    counts = []
    for score, stream in data.streams.items():
        normals, by_set = data.points(score, 0), {}
        unknowns = {name: record.tallies[place].points(score, 1) for name, place in places.items()}
        streams = {name: record.tallies[place].streams[score] for name, place in places.items()}
        for name, own in streams.items():
            pool = own if own is stream else StreamingMetrics.pooled([stream], [own])
            metrics = pool.compute()
            counts.append(FrameCounts(normals, unknowns[name], sum(sizes)))
            values = vars(metrics) | {"ap_normal_positive": pool.compute(normal_positive=True).ap}
            by_set[name] = {key: values[key] for key in (*_AVERAGED, *_OF_ONE_SET)}
            by_set[name]["best_f1"], by_set[name]["best_f1_threshold"] = metrics.best_f1()
            by_condition = zip(CONDITIONS, counts[-1].measure(conditions[name]).tolist(), strict=True)
            by_set[name]["conditions"] = {key: dict(zip(MEASURES, row, strict=True)) for key, row in by_condition}
            into.curves.setdefault(name, {})[score] = _thinned(metrics)
        into.scores[score] = mean_of(by_set.values(), _AVERAGED) | {"sets": by_set}
        into.histograms[score] = _histogram(stream, streams, [normals, *unknowns.values()])
    if resampled:
        moves = bootstrap(counts, sizes).reshape(len(data.streams), len(places), -1, len(MEASURES))
        for found, by_place in zip(into.scores.values(), moves, strict=True):
            for entry, moved in zip([found, *found["sets"].values()], [by_place.mean(0), *by_place], strict=True):
                entry["intervals"] = {key: interval(entry[key], moved[:, n]) for n, key in enumerate(MEASURES)}


def mean_of(entries: Iterable[Mapping[str, Any]], keys: Iterable[str]) -> dict[str, Any]:
    entries = list(entries)
    return {key: float(np.mean([entry[key] for entry in entries])) for key in keys}


def _conditions(looks: np.ndarray, sizes: list[int], place: int) -> np.ndarray:
    """`[CONDITIONS, frames]`: the frames of the first set and of this one, halved by brightness and by contrast."""
    inside = np.isin(np.arange(len(sizes)).repeat(sizes), [0, place])
    low = (looks <= np.median(looks[inside], 0)).T
    return (np.stack([low[0], ~low[0], low[1], ~low[1]]) & inside).astype(np.float64)


def _thinned(metrics: OodMetrics) -> Curves:
    curve = metrics.curve
    tpr, fpr = curve.caught / metrics.unknown_count, curve.flagged / metrics.normal_count
    shares = np.linspace(0, 1, 201)
    steps = np.concatenate([tpr.searchsorted(shares), tpr.searchsorted(0.9 + shares / 10), fpr.searchsorted(shares)])
    steps = np.unique(steps.clip(max=len(tpr) - 1))
    # Each step starts where the one before it ended, so that few unknowns give a staircase, as they should.
    before = (curve.caught - curve.unknowns)[steps] / metrics.unknown_count
    pairs = (
        (curve.above[steps] / metrics.normal_count, fpr[steps]),
        (before, tpr[steps]),
        [curve.precision[steps]] * 2,
    )
    return Curves(*(np.stack(pair, 1).ravel() for pair in pairs))


def _histogram(normal: StreamingMetrics, unknown: Mapping[str, StreamingMetrics], points: list[Points]) -> Histogram:
    limits = [np.quantile(p.values, [0.002, 0.998], weights=p.weights, method="inverted_cdf") for p in points]
    low, high = float(np.min(limits)), float(np.max(limits))
    edges = np.linspace(low, max(high, low + 1e-4 * max(abs(low), 1e-6)), _HISTOGRAM_BINS + 1)

    def shares(stream: StreamingMetrics, side: int) -> np.ndarray:
        below = stream.counts_below(np.append(edges[1:-1], np.inf))[side]
        return np.diff(below, prepend=0) / below[-1]

    return Histogram(edges, shares(normal, 0), {name: shares(stream, 1) for name, stream in unknown.items()})


def alarm_shares(record: Record) -> dict[str, Any]:
    """How often the monitor's own threshold fires, on frames with nothing unknown and on the others."""
    groups = {"normal": record.frame_truth >= 0, "unknown": record.frame_truth == UNKNOWN}
    return {name: {"frames": int(own.sum()), "alarms": int(record.alarms[own].sum())} for name, own in groups.items()}


def plain(value: Any) -> Any:
    """As JSON holds it: an undefined figure is null, never NaN."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
