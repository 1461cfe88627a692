"""Random changes to whole batches, and outliers pasted into frames. All randomness is torch's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.data.splits import Boxes, open_split
from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN
from oddlens.training.examples import outlier_classes, read
from oddlens.training.schema import Outliers

_LEAST_SIDE = 16


def jitter(frames: Tensor, flip: bool, shift: int, zoom: float = 1.0) -> Tensor:
    """uint8 `[B,H,W,3]` to float `[B,3,H,W]`: mirrored, moved by up to `shift` pixels, enlarged up to `zoom` times."""
    count, height, width, _ = frames.shape
    scale = zoom ** -torch.rand(count, 1)
    mirror = torch.where(torch.rand(count, 1) < 0.5 * flip, -1.0, 1.0)
    offset = 2 * torch.randint(-shift, shift + 1, (count, 2)) / torch.tensor([width, height])
    offset += (1 - scale) * (2 * torch.rand(count, 2) - 1)
    transform = torch.cat([torch.cat([mirror * scale, scale], 1).diag_embed(), offset[..., None]], 2)
    grid = F.affine_grid(transform, [count, 3, height, width], align_corners=False)
    return F.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, padding_mode="reflection", align_corners=False)


def read_cutouts(outliers: Outliers) -> list[Tensor]:
    """Things to paste, each uint8 `[h,w,3]`: the boxes of a detection set, or else whole pictures."""
    split = open_split(outliers.path)
    trained, _ = outlier_classes(outliers, tuple(split.class_names))
    cutouts = []
    for example in read(split):
        picture, labels = torch.from_numpy(example.image), example.labels
        if isinstance(labels, Boxes):
            corners = torch.as_tensor(labels.boxes).clamp_min(0).long().tolist()
            wanted = [box for box, label in zip(corners, labels.labels, strict=True) if label < 0 or label in trained]
            cutouts += [picture[top:bottom, left:right].clone() for left, top, right, bottom in wanted]
        elif not isinstance(labels, int) or labels < 0 or labels in trained:
            cutouts.append(picture)
    cutouts = [cutout for cutout in cutouts if min(cutout.shape[:2]) >= _LEAST_SIDE]
    if not cutouts:
        raise InputError(f"{outliers.path} has nothing to paste: give pictures or boxes of {_LEAST_SIDE} px or more.")
    return cutouts


def _blob(height: int, width: int) -> Tensor:
    """A mask with a wavy outline, so that straight edges do not give an outlier away."""
    y, x = torch.linspace(-1, 1, height)[:, None], torch.linspace(-1, 1, width)
    waves = torch.arange(2, 6)[:, None, None] * torch.atan2(y, x) + 2 * math.pi * torch.rand(4, 1, 1)
    return torch.hypot(y, x) < 0.8 + 0.07 * waves.sin().sum(0)


def paste(frame: Tensor, labels: Tensor, cutouts: Sequence[Tensor]) -> None:
    """Put one random cutout into `frame [H,W,3]`, at 10% to 50% of its shorter side, and label it UNKNOWN."""
    cutout = cutouts[int(torch.randint(len(cutouts), ()))]
    scale = (0.1 + 0.4 * float(torch.rand(()))) * min(labels.shape) / math.sqrt(cutout[..., 0].numel())
    height, width = (min(max(3, round(scale * side)), most) for side, most in zip(cutout.shape, labels.shape))  # noqa: B905
    pixels = F.interpolate(cutout.permute(2, 0, 1)[None], (height, width), mode="bilinear", antialias=True)
    top, left = int(torch.randint(len(labels) - height + 1, ())), int(torch.randint(labels.shape[1] - width + 1, ()))
    inside, place = _blob(height, width), (slice(top, top + height), slice(left, left + width))
    frame[place][inside] = pixels[0].permute(1, 2, 0)[inside]
    labels[place][inside] = UNKNOWN
