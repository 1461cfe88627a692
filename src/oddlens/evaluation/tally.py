"""What an evaluation keeps of the scores: bounded streams for the metrics, and a sketch of each frame."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oddlens.evidence import UNKNOWN
from oddlens.metrics.resampling import Points, sketch_ranks
from oddlens.metrics.streaming import StreamingMetrics, ordered

# Enough bins for metrics within 1e-4, and few enough that many scores stay cheap.
CAPACITY = 1 << 19


def _new_stream() -> StreamingMetrics:
    return StreamingMetrics(CAPACITY)


class ScoreTally:
    """The scores of one set, by name. Side 0 is normal, and side 1 unknown."""

    def __init__(self) -> None:
        self.streams: dict[str, StreamingMetrics] = defaultdict(_new_stream)
        self._sketches: tuple[list[Points], list[Points]] = ([], [])  # their values are [points, scores]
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
            self._waiting.append((side, np.full(len(ranks), number, np.int32), torch.stack(sketches, 1), weights))

    def add_items(self, numbers: np.ndarray, scores: Mapping[str, Tensor], truth: np.ndarray) -> None:
        """Scores of images or boxes, each with its frame's number."""
        for side, (chosen, index) in enumerate(_sides(truth, scores)):
            values = [score.index_select(0, index) for score in scores.values()]
            for name, own in zip(scores, values, strict=True):
                self._stream(name, side, own)
            self._waiting.append((side, numbers[chosen], torch.stack(values, 1), np.ones(len(chosen), np.int32)))

    def _stream(self, name: str, side: int, values: Tensor) -> None:
        self.streams[name].add(*((values, values[:0]) if side == 0 else (values[:0], values)))

    def finish(self) -> None:
        """Brings everything to the host, and frees the waiting scores."""
        for stream in self.streams.values():
            stream.flush()
        for side, frames, values, weights in self._waiting:
            self._sketches[side].append(Points(frames, values.cpu().numpy(), weights))
        self._waiting.clear()

    def merge(self, other: "ScoreTally") -> Self:
        for name, stream in other.streams.items():
            self.streams[name].merge(stream)
        for own, more in zip(self._sketches, other._sketches, strict=True):
            own += more
        return self

    def points(self, name: str, side: int) -> Points:
        column = list(self.streams).index(name)
        return Points.join(part._replace(values=part.values[:, column]) for part in self._sketches[side])

    def frames_with(self, side: int) -> int:
        return len(np.unique(np.concatenate([part.frames for part in self._sketches[side]])))


def _sides(truth: np.ndarray, scores: Mapping[str, Tensor]) -> list[tuple[np.ndarray, Tensor]]:
    """The flat places of the normals and of the unknowns, on the host and on the scores' device."""
    device = next(iter(scores.values())).device
    places = np.flatnonzero(truth >= 0), np.flatnonzero(truth == UNKNOWN)
    return [(chosen, torch.from_numpy(chosen).to(device, non_blocking=device.type == "cuda")) for chosen in places]
