"""The few pictures that an evaluation keeps: typical scenes, and the deciding score's worst mistakes."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from oddlens.evaluation.protocol import Frames
from oddlens.evidence import UNKNOWN
from oddlens.watcher import stretch

_SIDE = 360
_SCENES = 3
_WORST_FRAMES = 4
_WORST_ITEMS = 8
# A typical scene shows an unknown that can be seen in a thumbnail.
_VISIBLE_SHARE = 0.005


@dataclass(frozen=True)
class View:
    """A thumbnail. Those of segmented frames have `truth` and `maps`, at the same size."""

    name: str
    value: float
    image: np.ndarray
    truth: np.ndarray | None = None
    maps: Mapping[str, np.ndarray] | None = None


class Gallery:
    """Each shelf keeps the views with the smallest keys, which do not depend on the order of the frames."""

    def __init__(self) -> None:
        self._shelves: dict[str, list[tuple[tuple[float, ...], View]]] = {"scenes": [], "misses": [], "false": []}
        self._worst = _WORST_ITEMS

    def views(self, shelf: str) -> list[View]:
        return [view for _, view in self._shelves[shelf]]

    def add_frame(
        self, number: int, name: str, image: np.ndarray, scores: Mapping[str, Tensor], truth: np.ndarray
    ) -> None:
        """A miss is a frame whose unknown pixels have a low mean; a false alarm, one with a high normal pixel."""
        self._worst = _WORST_FRAMES
        first = next(iter(scores))
        score, is_unknown = scores[first].cpu().numpy(), truth == UNKNOWN
        alone = partial(_frame_view, name, image, truth, {first: scores[first]})
        if is_unknown.any():
            mean = float(score[is_unknown].mean())
            self._offer("misses", (mean, number), partial(alone, mean))
            key = (is_unknown.mean() < _VISIBLE_SHARE, zlib.crc32(name.encode(errors="replace")), number)
            self._offer("scenes", key, partial(_frame_view, name, image, truth, scores, mean))
        if (peak := float(np.where(truth >= 0, score, -np.inf).max())) > -np.inf:
            self._offer("false", (-peak, number), partial(alone, peak))

    def add_items(
        self, prefix: str, frames: Frames, owners: np.ndarray, score: Tensor, truth: np.ndarray, boxes: Tensor | None
    ) -> None:
        """Images, or with `boxes` detections. `owners` gives each one's place in `frames`."""
        for item, (place, value, label) in enumerate(zip(owners.tolist(), score.tolist(), truth.tolist(), strict=True)):
            example, box = frames.examples[place], None if boxes is None else boxes[item]
            make = partial(_item_view, f"{prefix}/{example.name}", value, example.image, box)
            if label == UNKNOWN:
                self._offer("misses", (value, frames.numbers[place]), make)
            elif label >= 0:
                self._offer("false", (-value, frames.numbers[place]), make)

    def merge(self, other: "Gallery") -> Self:
        self._worst = min(self._worst, other._worst)
        for shelf, kept in other._shelves.items():
            self._keep(shelf, kept)
        return self

    def _room(self, shelf: str) -> int:
        return _SCENES if shelf == "scenes" else self._worst

    def _offer(self, shelf: str, key: tuple[float, ...], make: Callable[[], View]) -> None:
        kept = self._shelves[shelf]
        if len(kept) < self._room(shelf) or key < kept[-1][0]:
            self._keep(shelf, [(key, make())])

    def _keep(self, shelf: str, more: list[tuple[tuple[float, ...], View]]) -> None:
        self._shelves[shelf] = sorted(self._shelves[shelf] + more, key=lambda entry: entry[0])[: self._room(shelf)]


def _thumbnail(image: np.ndarray) -> np.ndarray:
    picture = Image.fromarray(image)
    picture.thumbnail((_SIDE, _SIDE))
    return np.asarray(picture)


def _frame_view(name: str, image: np.ndarray, truth: np.ndarray, scores: Mapping[str, Tensor], value: float) -> View:
    small = _thumbnail(image)
    size = (small.shape[0], small.shape[1])
    maps = {key: stretch(score, size).cpu().numpy().copy() for key, score in scores.items()}
    return View(name, value, small, stretch(torch.from_numpy(truth), size).numpy().copy(), maps)


def _item_view(name: str, value: float, image: np.ndarray, box: Tensor | None) -> View:
    if box is not None:
        left, top, right, bottom = box.clamp_min(0).long().tolist()
        image = image[min(top, len(image) - 1) : bottom + 1, min(left, image.shape[1] - 1) : right + 1]
    return View(name, value, _thumbnail(image))
