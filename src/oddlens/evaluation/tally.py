"""What an evaluation keeps of the scores: bounded streams for the metrics, and a sketch of each frame."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oddlens.evidence import UNKNOWN
from oddlens.metrics.resampling import Points, sketch_ranks
from oddlens.metrics.streaming import StreamingMetrics, ordered

# Enough bins for metrics within 1e-4, and few enough that many scores stay cheap.
CAPACITY = 1 << 19
_KINDS = (np.int32, np.float32, np.int32)
_MOST_WAITING = 64  # sketches on an accelerator, which the host must wait for


def _new_stream() -> StreamingMetrics:
    return StreamingMetrics(CAPACITY)


class ScoreTally:
    """The scores of one set, by name. Side 0 is normal, and side 1 unknown."""

    def __init__(self) -> None:
        self.streams: dict[str, StreamingMetrics] = defaultdict(_new_stream)
        # The columns of each side's Points. Small arrays, kept for every frame, would each pin megabytes of the heap.
        self._sketches = [[bytearray() for _ in Points._fields] for _ in range(2)]
        self._waiting: list[tuple[int, np.ndarray, Tensor, np.ndarray]] = []

    def add_frame(self, number: int, scores: Mapping[str, Tensor], truth: np.ndarray) -> None:
        """One frame's maps. The work stays on their device."""
        for side, (chosen, index) in enumerate(_sides(truth, scores)):
            ranks, weights = sketch_ranks(len(chosen))
            places, sketches = torch.from_numpy(ranks).to(index.device), []
            for name, score in scores.items():
                values = ordered(score.flatten().index_select(0, index))
                self._stream(name, side, values)
                sketches.append(values[places])
            self._keep(side, np.full(len(ranks), number), torch.stack(sketches, 1), weights)

    def add_items(self, numbers: np.ndarray, scores: Mapping[str, Tensor], truth: np.ndarray) -> None:
        """Scores of images or boxes, each with its frame's number."""
        for side, (chosen, index) in enumerate(_sides(truth, scores)):
            values = [score.index_select(0, index) for score in scores.values()]
            for name, own in zip(scores, values, strict=True):
                self._stream(name, side, own)
            self._keep(side, numbers[chosen], torch.stack(values, 1), np.ones(len(chosen)))

    def _stream(self, name: str, side: int, values: Tensor) -> None:
        self.streams[name].add(*((values, values[:0]) if side == 0 else (values[:0], values)))

    def finish(self) -> None:
        """Brings everything to the host, and frees the waiting scores."""
        for stream in self.streams.values():
            stream.flush()
        self._store_waiting()

    def _keep(self, side: int, frames: np.ndarray, values: Tensor, weights: np.ndarray) -> None:
        self._waiting.append((side, frames, values, weights))
        if values.is_cpu or len(self._waiting) >= _MOST_WAITING:
            self._store_waiting()

    def _store_waiting(self) -> None:
        for side, frames, values, weights in self._waiting:
            parts = frames, values.cpu().numpy(), weights
            for column, part, kind in zip(self._sketches[side], parts, _KINDS, strict=True):
                column += part.astype(kind).tobytes()
        self._waiting.clear()

    def _points(self, side: int) -> Points:
        return Points(*map(np.frombuffer, self._sketches[side], _KINDS))

    def merge(self, other: "ScoreTally") -> Self:
        for name, stream in other.streams.items():
            self.streams[name].merge(stream)
        for own, more in zip(chain(*self._sketches), chain(*other._sketches), strict=True):
            own.extend(more)
        return self

    def points(self, name: str, side: int) -> Points:
        points = self._points(side)
        return points._replace(values=points.values[list(self.streams).index(name) :: len(self.streams)])

    def frames_with(self, side: int) -> int:
        return len(np.unique(self._points(side).frames))


def _sides(truth: np.ndarray, scores: Mapping[str, Tensor]) -> list[tuple[np.ndarray, Tensor]]:
    """The flat places of the normals and of the unknowns, on the host and on the scores' device."""
    device = next(iter(scores.values())).device
    places = np.flatnonzero(truth >= 0), np.flatnonzero(truth == UNKNOWN)
    return [(chosen, torch.from_numpy(chosen).to(device, non_blocking=device.type == "cuda")) for chosen in places]
