"""Requiring an object in several frames in a row."""

from collections.abc import Sequence
from typing import Any

Box = tuple[int, int, int, int]
# Between two frames an object may move clear of itself by half its size, and this share of the frame's.
_DRIFT = 0.02


class Streaks:
    def __init__(self) -> None:
        self._next: tuple[Any, int] | None = None
        self._boxes: list[tuple[Box, int]] = []

    def update(self, place: tuple[Any, int], boxes: Sequence[Box], side: int) -> list[int]:
        """For each box, the number of frames in a row, up to this one, that held something there."""
        before = self._boxes if place == self._next else []
        lengths = [1 + max((n for old, n in before if _near(box, old, side)), default=0) for box in boxes]
        self._next, self._boxes = (place[0], place[1] + 1), list(zip(boxes, lengths, strict=True))
        return lengths


def _near(box: Box, old: Box, side: int) -> bool:
    reach = _DRIFT * side + max(old[2] - old[0], old[3] - old[1]) / 2
    return max(box[0] - old[2], old[0] - box[2], box[1] - old[3], old[1] - box[3]) <= reach
