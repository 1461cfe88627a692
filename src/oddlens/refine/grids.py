"""Moving maps `[B,C,h,w]` between grids that all cover the same frame, in ways that export at any size."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _unchanged(maps: Tensor, size: Sequence[int]) -> bool:
    return not torch.compiler.is_exporting() and list(maps.shape[2:]) == list(size)


def at_most(maps: Tensor, most: int) -> list[Any]:
    """The size of the last two axes, with neither above `most`."""
    return [torch.sym_min(side, most) for side in maps.shape[-2:]]


def bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if _unchanged(maps, size) else F.interpolate(maps, size, mode="bilinear")


def area_mean(maps: Tensor, size: Sequence[int]) -> Tensor:
    """The mean of what each new cell covers. ONNX has no adaptive pooling, so this is two matrix products."""
    if _unchanged(maps, size):
        return maps
    return _overlaps(size[0], maps.shape[2], maps) @ (maps @ _overlaps(size[1], maps.shape[3], maps).T)


def _overlaps(new: int, old: int, like: Tensor) -> Tensor:
    starts = torch.arange(new, device=like.device)[:, None] * old
    cells = torch.arange(old, device=like.device) * new
    shared = (torch.minimum(starts + old, cells + new) - torch.maximum(starts, cells)).clamp_min(0).to(like.dtype)
    return shared / shared.sum(1, keepdim=True)


def shifts(maps: Tensor, reach: int, gap: int = 1) -> Iterator[tuple[int, int, Tensor]]:
    """`(down, across, maps seen from that many gaps away)` over a square window. The border repeats."""
    margin = reach * gap
    padded = F.pad(maps, (margin,) * 4, mode="replicate")
    for down in range(-reach, reach + 1):
        rows = padded[:, :, margin + down * gap : down * gap - margin or None]
        for across in range(-reach, reach + 1):
            yield down, across, rows[..., margin + across * gap : across * gap - margin or None]
