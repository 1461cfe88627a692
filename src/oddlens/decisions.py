"""From scores to alarms: thresholds set on normal frames alone."""

import math
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat
from torch import Tensor
from torch.nn import functional as F

from oddlens.errors import InputError

LOWEST = torch.finfo(torch.float32).min
Unit = Literal["frame", "pixel"]


class Signs(NamedTuple):
    """What a decision knows of each frame, each `[B]`."""

    peak: Tensor  # the largest score
    scene: Tensor  # the level of the frame as a whole
    detail: Tensor  # how much there is to see; a covered lens has next to none


class Decision(BaseModel):
    """A frame raises the alarm if a score is above `threshold`, or if the whole scene is unfamiliar."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    threshold: FiniteFloat
    outline: FiniteFloat  # an object spreads from its peak as far as this level
    scene_limit: FiniteFloat
    detail_floor: FiniteFloat
    false_alarms: float
    per: Unit = "frame"
    frames: int

    def judge(self, signs: Signs) -> tuple[Tensor, Tensor]:
        """`alarm` and `unfamiliar`. The comparisons are negated so that NaN raises the alarm."""
        unfamiliar = ~((signs.scene <= self.scene_limit) & (signs.detail >= self.detail_floor))
        return unfamiliar | ~(signs.peak <= self.threshold), unfamiliar


def detail(inputs: Tensor) -> Tensor:
    """The mean second difference of a 16x16 thumbnail. Neither sensor noise nor a smooth glow adds much to it."""
    rows, columns = (torch.arange(128, device=inputs.device) * side // 128 for side in inputs.shape[2:])
    cells = F.avg_pool2d(inputs.index_select(2, rows).index_select(3, columns).float(), 8)
    both = torch.cat([cells, cells.mT], 1)
    return (both[..., 2:] + both[..., :-2] - 2 * both[..., 1:-1]).abs().mean((1, 2, 3))


def require_enough(count: int, false_alarms: float, unit: str) -> None:
    if count < (needed := needed_for(false_alarms)):
        raise InputError(
            f"A false-alarm budget of {false_alarms:g} needs at least {needed} normal {unit}s, and there are {count}: "
            f"give more, or raise the budget."
        )


def needed_for(false_alarms: float) -> int:
    if not 0 < false_alarms < 1:
        raise InputError(f"The false-alarm budget is {false_alarms:g}: give a share between 0 and 1, such as 0.05.")
    return max(1, math.ceil(1 / false_alarms - 1 - 1e-9))


def conformal_threshold(normal: Tensor, false_alarms: float, unit: str) -> float:
    """A fresh score from the same source as `normal` exceeds this with probability at most `false_alarms`."""
    require_enough(len(normal), false_alarms, unit)
    allowed = min(len(normal), math.floor((len(normal) + 1) * false_alarms + 1e-9))
    return _just_above(float(normal.topk(max(1, allowed)).values[-1]))


def _just_above(value: float) -> float:
    """Another batch size changes a score's last digits, and that must not raise an alarm."""
    return value + 1e-5 * abs(value)


def decide(
    signs: Signs, false_alarms: float, pixels: Tensor | None = None, earlier: Decision | None = None
) -> Decision:
    """From the signs of normal frames. With a sample of their `pixels`, the budget is per pixel.

    Scenes that an `earlier` decision found familiar stay so: one drive's frames must not make all other roads strange.
    """
    per: Unit = "frame" if pixels is None else "pixel"
    threshold = conformal_threshold(signs.peak if pixels is None else pixels, false_alarms, per)
    # The scene's limits lie outside all that normal frames showed, so that they take next to nothing of the budget.
    highest, usual = float(signs.scene.max()), float(signs.scene.median())
    scene_limit = _just_above(highest + (highest - usual) * 4 / math.sqrt(len(signs.scene)))
    return Decision(
        threshold=threshold,
        outline=min(threshold, _just_above(float(signs.peak.median()))),
        scene_limit=max(scene_limit, earlier.scene_limit) if earlier else scene_limit,
        detail_floor=float(signs.detail.min()) / 4,
        false_alarms=false_alarms,
        per=per,
        frames=len(signs.peak),
    )
