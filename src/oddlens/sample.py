"""A bounded, uniform sample of Evidence rows from all the fitting data."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oddlens import distributed
from oddlens.errors import InputError, ModelError
from oddlens.evidence import Evidence
from oddlens.moments import column_mean, covariance, solve

DEFAULT_ROWS = 250_000
Keys = NDArray[np.uint64]


def _hash(images: NDArray[np.uint64], positions: int) -> Keys:
    """SplitMix64 of (image, position). It is a bijection, so no two rows tie."""
    keys = ((images[:, None] << 32) + np.arange(positions, dtype=np.uint64)).ravel() + 0x9E3779B97F4A7C15
    keys = (keys ^ (keys >> 30)) * 0xBF58476D1CE4E5B9
    keys = (keys ^ (keys >> 27)) * 0x94D049BB133111EB
    return keys ^ (keys >> 31)


class Sample:
    """The `capacity` rows with the smallest hash of (image number, position).

    One pass fills it, the order of batches does not matter, and shards merge exactly. Rows come out in hash
    order, so any run of them is a uniform sample too.
    """

    def __init__(self, capacity: int = DEFAULT_ROWS) -> None:
        if capacity < 2:
            raise InputError(f"A sample of {capacity} rows is too small to fit on: allow at least 2.")
        self.capacity = capacity
        self.of_pixels = False
        self._keys: Keys = np.empty(0, np.uint64)
        self._columns: list[Tensor] = []  # labels, features, logits, then layers
        self._sorted = True
        self._borrowed = False  # the columns are the caller's own tensors

    @classmethod
    def of(cls, evidence: Evidence, labels: Tensor | None = None) -> Self:
        """Every row of `evidence`. Rows `[N,D]` are not copied, so leave them as they are until the fit is done."""
        sample = cls(max(2, len(evidence) * evidence.features.shape[2:].numel()))
        if evidence.features.ndim == 2 and len(evidence) > 1 and (labels is None or labels.min() >= 0):
            sample._keys = _hash(np.arange(len(evidence), dtype=np.uint64), 1)
            sample._columns = _columns(evidence.map(lambda tensor: tensor.detach().float().cpu().contiguous()), labels)
            sample._sorted, sample._borrowed = False, True
        else:
            sample.add(evidence, range(len(evidence)), labels)
        return sample

    def __len__(self) -> int:
        return len(self._keys)

    def add(
        self, evidence: Evidence, image_numbers: Sequence[int], labels: Tensor | None = None, keep: Tensor | None = None
    ) -> None:
        """Offer `[B,D,...]` evidence, with each image's place in the whole set.

        `labels [B,...]` default to the model's prediction. Rows with a negative label, or outside `keep`, stay out.
        """
        self.of_pixels = evidence.features.ndim > 3
        positions = evidence.features.shape[2:].numel()
        keys = _hash(np.asarray(image_numbers, np.uint64), positions)
        wanted = keys < self._keys.max() if len(self) == self.capacity else np.ones(len(keys), bool)
        for mask in (keep, None if labels is None else labels >= 0):
            if mask is not None:
                wanted &= mask.flatten().cpu().numpy()
        offered = np.flatnonzero(wanted)
        offered = offered[np.argsort(keys[offered])]
        chosen, slots = self._admit(keys[offered])
        if not len(slots):
            return
        index = torch.from_numpy(offered[chosen])
        image, position = index // positions, index % positions
        rows = evidence.map(lambda tensor: _take(tensor.detach(), image, position))
        self._store(slots, _columns(rows, None if labels is None else labels.flatten().cpu()[index]))

    def merge(self, other: "Sample") -> None:
        self.of_pixels |= other.of_pixels
        order = np.argsort(other._keys)
        chosen, slots = self._admit(other._keys[order])
        if len(slots):
            self._store(slots, [column[torch.from_numpy(order[chosen])] for column in other._columns])

    def merge_processes(self) -> None:
        """Become the sample of every process's rows. Only the rows that stay are sent."""
        if distributed.world_size() == 1:
            return
        staying = np.sort(np.concatenate(distributed.gather(self._keys)))[: self.capacity]
        self._reorder(np.flatnonzero(np.isin(self._keys, staying)))
        for rank, other in enumerate(distributed.gather(self)):
            if rank != distributed.rank():
                self.merge(other)

    def _admit(self, keys: Keys) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Which of `keys` enter, and the slots that they take: new ones, then those of the rows that they evict."""
        held = len(self)
        both = np.concatenate([self._keys, keys])
        stays = np.ones(len(both), bool)
        if len(both) > self.capacity:
            stays = both < np.partition(both, self.capacity)[self.capacity]
        chosen = np.flatnonzero(stays[held:])
        size = int(stays.sum())
        slots = np.concatenate([np.arange(held, size), np.flatnonzero(~stays[:held])])
        self._keys = both[:size]
        self._keys[slots] = keys[chosen]
        return chosen, slots

    def _store(self, slots: NDArray[np.intp], rows: list[Tensor]) -> None:
        """`rows` come in hash order."""
        if not self._columns:
            self._columns = rows
            return
        # Pages that are never written cost no memory, so the full capacity is reserved at once.
        if self._borrowed or len(self._columns[0]) < self.capacity:
            self._columns = [self._reserved(held) for held in self._columns]
        for column, new in zip(self._columns, rows, strict=True):
            column.index_copy_(0, torch.from_numpy(slots), new)
        self._sorted = self._borrowed = False
        for statistic in ("mean", "covariance", "head"):
            self.__dict__.pop(statistic, None)

    def _reserved(self, held: Tensor) -> Tensor:
        column = held.new_empty(self.capacity, *held.shape[1:])
        column[: len(held)] = held
        return column

    def _reorder(self, order: NDArray[np.intp]) -> None:
        self._keys = self._keys[order]
        self._columns, self._borrowed = [_rows_at(column, order) for column in self._columns], False

    def _in_order(self) -> list[Tensor]:
        if len(self) < 2:
            raise InputError(
                f"Only {len(self)} normal rows to fit on: give more images, with known pixels or detected boxes."
            )
        if not self._sorted:
            self._reorder(np.argsort(self._keys))
            self._sorted = True
        return self._columns

    @property
    def evidence(self) -> Evidence:
        return _evidence(self._in_order())

    @property
    def labels(self) -> Tensor:
        return self._in_order()[0]

    def part(self, rows: slice) -> Evidence:
        """`evidence[rows]`, without putting the other rows in order."""
        if not self._borrowed:
            return self.evidence[rows]
        places = np.argsort(self._keys)[rows]
        return _evidence([_rows_at(column, places) for column in self._columns])

    def in_any_order(self) -> tuple[Evidence, Tensor]:
        """`evidence` and `labels` for sums over all rows, which need no sorted copy of them."""
        columns = self._columns if self._borrowed else self._in_order()
        return _evidence(columns), columns[0]

    @cached_property
    def mean(self) -> Tensor:
        """Of the features, in float64."""
        return column_mean(self.in_any_order()[0].features)

    @cached_property
    def covariance(self) -> Tensor:
        """Of the features, in float64. Scores share it, and `head` leaves it behind if it comes first."""
        return covariance(self.in_any_order()[0].features, self.mean)

    @cached_property
    def head(self) -> tuple[Tensor, Tensor]:
        """Weight `[C,D]` and bias `[C]` of the linear map from features to logits, by least squares.

        This recovers a linear last layer, and gives the nearest linear one for a 3x3 or summed head.
        """
        rows, _ = self.in_any_order()
        own, cross = covariance(rows.features, self.mean, rows.logits).tensor_split([len(self.mean)])
        weight = solve(self.__dict__.setdefault("covariance", own), cross)
        return weight, column_mean(rows.logits) - weight @ self.mean


def _columns(rows: Evidence, labels: Tensor | None) -> list[Tensor]:
    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in rows.tensors):
        raise ModelError("The features or logits hold NaN or infinity: check the model's weights and its input.")
    if labels is None:
        labels = rows.logits.max(1).indices if rows.logits.shape[1] else torch.zeros(len(rows))
    if labels.numel() != len(rows):
        raise InputError(f"There are {labels.numel()} labels for {len(rows)} rows: give one for each.")
    return [labels.flatten().cpu().long(), *rows.tensors]


def _evidence(columns: list[Tensor]) -> Evidence:
    _, features, logits, *layers = columns
    return Evidence(features, logits, tuple(layers))


def _rows_at(rows: Tensor, places: NDArray[np.intp]) -> Tensor:
    # NumPy asks the system for huge pages, so its large new arrays fill several times faster than torch's.
    taken = torch.from_numpy(np.empty((len(places), *rows.shape[1:]), rows.numpy().dtype))
    return torch.index_select(rows, 0, torch.from_numpy(places), out=taken)


def _take(tensor: Tensor, image: Tensor, position: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return _rows_at(tensor.float().cpu(), image.numpy())
    return tensor.flatten(2)[image, :, position].float().cpu()
