"""What a monitor and its exported file have in common: they take images, raise alarms and find objects."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oddlens.adapters import Task
from oddlens.batches import stacks
from oddlens.data.images import read_image
from oddlens.decisions import LOWEST, Decision
from oddlens.errors import InputError, ModelError, NotFittedError
from oddlens.objects import Finding, find_objects
from oddlens.result import Result


class Watcher:
    """`region` is a bool mask of any size, stretched over each frame: scores outside it raise no alarm."""

    class_names: tuple[str, ...] = ()
    decision: Decision | None = None
    region: Tensor | None = None
    normal_range: tuple[float, float] | None = None  # the median and 99th percentile of normal scores

    @property
    def task(self) -> Task:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def respond(self, pictures: Tensor) -> Result:
        """One forward pass over a stack of pictures, with no verdict and no check. A fault makes `peak` NaN."""
        raise NotImplementedError

    def for_lane(self, threads: int) -> "Watcher | None":
        """An equal that one more thread may call meanwhile, computing on `threads`. None if that may be unsafe."""
        return None

    def __call__(self, images: Any) -> Result:
        """A float `[B,3,H,W]` goes to the model as it is; paths, PIL images and uint8 arrays are preprocessed."""
        with torch.no_grad():
            result = Result.join([self.respond(pictures) for pictures in stacks(images)])
        # The call's only wait for the device, however many scores there are.
        if not result.signs.peak.isfinite().all():
            raise ModelError("The input or the model's output holds NaN or infinity: check the images and the weights.")
        if self.decision is None:
            return result
        alarm, unfamiliar = self.decision.judge(result.signs)
        return replace(result, alarm=alarm, unfamiliar=unfamiliar)

    def objects(self, result: Result, on_road: bool = False) -> list[list[Finding]]:
        """The unknown objects in each image of `result`. `on_road` keeps those on or touching the road."""
        if self.decision is None:
            raise NotFittedError("Objects need a threshold: calibrate the monitor on normal frames first.")
        return find_objects(result, self.decision, self.class_names, on_road)

    def watch_region(self, mask: Any) -> None:
        """Raise alarms only where `mask`, an image file or an `[H,W]` array, is nearer its largest value than zero."""
        if self.task == "images":
            raise InputError("A classifier scores whole images, so it cannot watch a region: leave the region out.")
        values = torch.as_tensor(read_image(Path(mask)).max(2) if isinstance(mask, str | os.PathLike) else mask).float()
        if values.ndim != 2 or not values.max() > 0:
            raise InputError("The region is empty, or not [H,W]: give a mask that is white where to watch.")
        self.region = values > values.max() / 2

    def within_region(self, score: Any, prediction: Any, size: tuple[int, int]) -> Any:
        if self.region is None or self.task == "images":
            return score
        if self.task == "pixels":
            return score.where(stretch(self.region.to(score.device), size), LOWEST)
        return [
            own.where(self._overlaps(found["boxes"], size), LOWEST)
            for own, found in zip(score, prediction, strict=True)
        ]

    def _overlaps(self, boxes: Tensor, size: tuple[int, int]) -> Tensor:
        assert self.region is not None
        region = self.region.to(boxes.device, torch.float32)
        spans = []
        for axis, (low, high) in enumerate([(1, 3), (0, 2)]):
            starts = torch.arange(region.shape[axis], device=boxes.device) * size[axis] / region.shape[axis]
            ends = starts + size[axis] / region.shape[axis]
            spans.append(((ends > boxes[:, low, None]) & (starts < boxes[:, high, None])).float())
        return ((spans[0] @ region) * spans[1]).sum(1) > 0


def stretch(values: Tensor, size: tuple[int, int]) -> Tensor:
    """Nearest-neighbour resizing of the last two axes, for any dtype: it invents no values."""
    for axis, side in zip((-1, -2), size[::-1], strict=True):
        if torch.compiler.is_exporting() or values.shape[axis] != side:
            centres = (2 * torch.arange(side, device=values.device) + 1) * values.shape[axis] // (2 * side)
            values = values.index_select(axis, centres)
    return values


def peaks(watched: Any) -> Tensor:
    """The largest score of each image. An image with no boxes has the lowest float32."""
    if isinstance(watched, Tensor):
        return watched if watched.ndim == 1 else watched.amax((1, 2))
    return torch.stack([torch.cat([scores, scores.new_full((1,), LOWEST)]).amax(0) for scores in watched])
