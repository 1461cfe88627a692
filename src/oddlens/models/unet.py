"""The U-Net of the Energy-Aware NECO paper (Zhang, Huang and Cao, 2026)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.parts import Part


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise((inputs, outputs, outputs)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(Part):
    """Each width after the first halves the resolution. The 1x1 head sees `widths[0]` features at the input's size."""

    def __init__(self, classes: int, widths: Sequence[int] = (32, 64, 128, 256, 256), dropout: float = 0.1) -> None:
        super().__init__()
        if len(widths) < 2 or min(widths) < 1:
            raise InputError(f"A U-Net needs two or more positive widths, not {list(widths)}: try [32, 64, 128].")
        self.down = nn.ModuleList(_block(before, width) for before, width in pairwise((3, *widths)))
        self.up = nn.ModuleList()
        width = widths[-1]
        for level in reversed(range(len(widths) - 1)):
            joined, width = width + widths[level], widths[max(level - 1, 0)]
            self.up.append(_block(joined, width))
        self.dropout = nn.Dropout2d(dropout)
        self.head = nn.Conv2d(width, classes, 1)

    def evidence(self, inputs: Tensor) -> Evidence:
        skips = [self.down[0](inputs)]
        for block in list(self.down)[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for block in self.up:
            skip = skips.pop()
            features = F.interpolate(features, skip.shape[2:], mode="bilinear")
            features = self.dropout(block(torch.cat([skip, features], 1)))
        return Evidence(features, self.head(features))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.evidence(inputs).logits
