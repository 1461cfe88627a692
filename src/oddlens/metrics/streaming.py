"""OOD metrics over any number of scores, in bounded memory.

The state counts each distinct float32 score, so it is exact until there are more than `capacity` of them. From then
on it drops the fewest low bits that make them fit. That choice depends on the set of scores alone, never on their
order, batching or sharding, and it follows their scale. Scores near the lowest and the highest keep more bits,
as that is where saturating scores crowd.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.metrics.ood import Curve, OodMetrics, flat_pair, require_both, require_finite, run_starts

_PENDING_SCORES = 1 << 21
_PENDING_TENSORS = 1 << 12
_FINE_BINS = 256
_LEAST_CAPACITY = 1 << 16


class _Table(NamedTuple):
    """Ascending integers that are ordered as the scores are, and how many scores fell on each."""

    keys: np.ndarray = np.empty(0, np.int32)
    counts: np.ndarray = np.empty(0, np.int64)


def ordered(scores: Tensor) -> Tensor:
    """Sorted along the last axis, on the scores' own device. On a CPU, NumPy's sort is some twenty times faster."""
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def _flip_negatives(bits: np.ndarray) -> np.ndarray:
    """Between a float32's bits and an integer in the same order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _grouped(keys: np.ndarray, counts: np.ndarray | None) -> _Table:
    starts = run_starts(keys)
    ends = np.append(starts[1:], len(keys))[: len(starts)]
    return _Table(keys[starts], ends - starts if counts is None else np.diff(counts.cumsum()[ends - 1], prepend=0))


class StreamingMetrics:
    """`update` with each batch, `merge` shards, then `compute`. Holds about 12 bytes a bin, and 8 MB of new scores."""

    def __init__(self, capacity: int = 1 << 20) -> None:
        if capacity < _LEAST_CAPACITY:
            raise InputError(f"A capacity of {capacity} bins is too small: give at least {_LEAST_CAPACITY}.")
        self.capacity = capacity
        self._tables = [_Table(), _Table()]
        self._sums = np.zeros(2)
        self._dropped_bits = 0
        self._lowest, self._highest = 2**31, -(2**31)
        self._lost_precision = False
        self._pending: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._pending_scores = 0

    def update(self, scores: Any, is_ood: Any) -> None:
        values, is_unknown = flat_pair(scores, is_ood)
        is_unknown = is_unknown.to(values.device)
        self.add(values[~is_unknown], values[is_unknown])

    def add(self, normal: Tensor, unknown: Tensor) -> None:
        """Flat scores that are already told apart. They wait on their device, so most calls never wait for it."""
        for pending, scores in zip(self._pending, (normal, unknown), strict=True):
            if scores.dtype == torch.float64:
                self._lost_precision |= not torch.equal(scores.float().double(), scores)
            for start in range(0, len(scores), _PENDING_SCORES):
                # Adding zero copies the scores, and makes -0.0 tie with 0.0.
                pending.append(scores[start : start + _PENDING_SCORES].float() + 0.0)
                self._pending_scores += len(pending[-1])
                if self._pending_scores >= _PENDING_SCORES or len(pending) >= _PENDING_TENSORS:
                    self.flush()

    def flush(self) -> None:
        """Counts the waiting scores, and frees their memory."""
        for side, pending in enumerate(self._pending):
            if pending:
                values = ordered(torch.cat(pending)).cpu().numpy()
                require_finite(values)
                pending.clear()
                self._sums[side] += values.sum(dtype=np.float64)
                keys = _flip_negatives(values.view(np.int32))
                self._lowest, self._highest = min(self._lowest, int(keys[0])), max(self._highest, int(keys[-1]))
                self._absorb(side, _grouped(self._rounded(keys), None))
        self._pending_scores = 0
        self._shrink()

    def merge(self, other: "StreamingMetrics") -> Self:
        """Takes in another shard's scores."""
        return self._take(other, (0, 1))

    @classmethod
    def pooled(cls, normal: Iterable["StreamingMetrics"], unknown: Iterable["StreamingMetrics"]) -> "StreamingMetrics":
        """The normals of some streams against the unknowns of others."""
        pool = cls()
        for side, streams in enumerate((normal, unknown)):
            for stream in streams:
                pool._take(stream, (side,))
        return pool

    def compute(self, *, normal_positive: bool = False) -> OodMetrics:
        """With `normal_positive` the two classes swap, and the scores change sign."""
        self.flush()
        normal, unknown = self._tables
        require_both(len(normal.keys), len(unknown.keys))
        thresholds = _flip_negatives(unknown.keys).view(np.float32)
        sums = self._sums
        blurred = [(self._bits_dropped_at(table.keys) > 0) | self._lost_precision for table in self._tables]
        if normal_positive:
            thresholds, sums = -_flip_negatives(normal.keys).view(np.float32)[::-1], -sums[::-1]
            unknown, normal = (_Table(~table.keys[::-1], table.counts[::-1]) for table in self._tables)
        running = np.append(0, normal.counts.cumsum())
        below = running[np.searchsorted(normal.keys, unknown.keys)]
        through = running[np.searchsorted(normal.keys, unknown.keys, "right")]
        tied, above = through - below, running[-1] - through
        curve = Curve(thresholds[::-1], unknown.counts[::-1], tied[::-1], above[::-1], running[-1])
        metrics = OodMetrics.of(curve, *sums.tolist())
        return _with_errors(metrics, blurred[0] if normal_positive else blurred[1][::-1])

    def counts_below(self, thresholds: np.ndarray) -> np.ndarray:
        """`[2, T]`: how many normals and unknowns lie under each threshold, to within one bin."""
        self.flush()
        keys = _flip_negatives(np.asarray(thresholds, np.float32).view(np.int32))
        return np.stack([np.append(0, t.counts.cumsum())[np.searchsorted(t.keys, keys)] for t in self._tables])

    @property
    def bins(self) -> int:
        return sum(len(table.keys) for table in self._tables)

    def _take(self, other: "StreamingMetrics", sides: Iterable[int]) -> Self:
        other.flush()
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self._lowest, self._highest = min(self._lowest, other._lowest), max(self._highest, other._highest)
        self._lost_precision |= other._lost_precision
        for side in sides:
            self._sums[side] += other._sums[side]
            self._absorb(side, other._tables[side])
        self._shrink()
        return self

    def _absorb(self, side: int, table: _Table) -> None:
        keys, counts = (np.concatenate(pair) for pair in zip(self._tables[side], table, strict=True))
        order = keys.argsort(kind="stable")  # Merges the two sorted runs in linear time.
        self._tables[side] = _Table(keys[order], counts[order])

    def _shrink(self) -> None:
        while True:
            self._tables = [_grouped(self._rounded(table.keys), table.counts) for table in self._tables]
            if self.bins <= self.capacity:
                return
            self._dropped_bits += 1

    def _bits_dropped_at(self, keys: np.ndarray) -> np.ndarray:
        """A bin may lose n bits if, at that width, `_FINE_BINS` bins lie between it and either extreme."""
        dropped = np.zeros(len(keys), np.int8)
        for bits in range(1, self._dropped_bits + 1):
            limits = np.array([(self._lowest >> bits) + _FINE_BINS, (self._highest >> bits) - _FINE_BINS + 1]) << bits
            start, stop = np.searchsorted(keys, np.clip(limits, -(2**31), 2**31 - 1).astype(np.int32))
            dropped[start:stop] = bits
        return dropped

    def _rounded(self, keys: np.ndarray) -> np.ndarray:
        dropped = self._bits_dropped_at(keys)
        return keys >> dropped << dropped


def _with_errors(metrics: OodMetrics, blurred: np.ndarray) -> OodMetrics:
    """Only the order inside a bin is lost. At best its unknowns all come first, and at worst last."""
    curve = metrics.curve
    unordered = curve.tied * blurred
    first = curve.caught - curve.unknowns + 1
    best, worst = curve.caught / (curve.caught + curve.above), first / (first + curve.flagged)
    return replace(
        metrics,
        auroc_error=float(curve.mean_over_unknowns(unordered) / 2 / curve.normals),
        ap_error=float(curve.mean_over_unknowns(np.maximum(best - curve.precision, curve.precision - worst) * blurred)),
        fpr95_error=float(unordered[curve.step_at(0.95)[0]] / curve.normals),
    )
