"""Learned upsampling: which pixels around a peak belong to the thing that raised it?"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.evidence import Evidence
from oddlens.refine.base import Refinement
from oddlens.refine.context import SLOPE, neighbour_likeness, salience_of
from oddlens.refine.grids import bilinear

ZOOM = 8


def _enlarged(maps: Tensor, times: int) -> Tensor:
    return F.interpolate(maps, scale_factor=times, mode="bilinear")


def _mean_around(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)


def _stack(*widths: int, gaps: tuple[int, ...] = (1, 1)) -> nn.Sequential:
    """3x3 convolutions with `gaps`, then a 1x1."""
    layers: list[nn.Module] = []
    for before, after, gap in zip(widths[:-2], widths[1:-1], gaps, strict=True):
        layers += [nn.Conv2d(before, after, 3, padding=gap, dilation=gap), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(widths[-2], widths[-1], 1))


def _colour_votes(inside: Tensor, colours: Tensor) -> Tensor:
    """Whether each colour is nearer the local mean `inside` or outside, and how far it is from both."""
    share = _mean_around(F.avg_pool2d(inside, ZOOM // 2))
    within, both = _mean_around(F.avg_pool2d(torch.cat([inside * colours, colours], 1), ZOOM // 2)).chunk(2, 1)
    to_inside, to_outside = (
        (colours - _enlarged(mean, ZOOM // 2)).square().sum(1, keepdim=True) + 0.01
        for mean in (within / (share + 1e-3), (both - within) / (1.001 - share))
    )
    return torch.cat([2 * (to_outside - to_inside) / (to_outside + to_inside), (to_outside + to_inside).sqrt()], 1)


class Matting(Refinement):
    """Enlarges a map eight times, moving each value toward the highest or the lowest nearby.

    A thing raises the scores of the cells around it too, and this halo would outrank fainter things. The network
    never sees the level of the map, only its shape, so it outlines faint and strong things alike.
    """

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, width, 4, 2, 1), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1), nn.ReLU())
        self.coarse = nn.Sequential(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.ReLU())
        self.textures = nn.Conv2d(width, 3, 1)
        self.cells = _stack(8, 32, 32, 4 * width)
        self.middle = _stack(3 * width + 8, 32, 32, 32, 5, gaps=(1, 1, 2))
        self.last = _stack(width + 7, width, width, 4)

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        odds = SLOPE * score[:, None]
        belongs, _ = self.belonging(odds, self.hints(evidence), self.guide(image, score))
        low, high = self.extremes(odds)
        floor, reach = _enlarged(torch.cat([(odds + 2 * low) / 3, 2 * (high - low) / 3], 1), ZOOM).chunk(2, 1)
        return (floor + reach * (belongs / 2).sigmoid() + 0.2 * belongs.clamp(-8, 4))[:, 0] / SLOPE

    @staticmethod
    def hints(evidence: Evidence) -> Tensor:
        return torch.cat([salience_of(evidence)[:, :2], neighbour_likeness(evidence.features)], 1)

    @staticmethod
    def guide(image: Tensor, score: Tensor) -> Tensor:
        return bilinear(image, [ZOOM * side for side in score.shape[1:]])

    @staticmethod
    def extremes(odds: Tensor) -> tuple[Tensor, Tensor]:
        low, high = _mean_around(F.max_pool2d(torch.cat([-odds, odds], 1), 5, 1, 2)).chunk(2, 1)
        return -low, high

    def belonging(self, odds: Tensor, hints: Tensor, guide: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds that a pixel of `guide` belongs to the nearby peak, and a draft of them at a quarter size."""
        low, high = self.extremes(odds)
        height = (odds - low) / (high - low + 1)
        guide = 4 * (guide - 0.45)
        fine = self.fine(
            guide if torch.compiler.is_exporting() else guide.contiguous(memory_format=torch.channels_last)
        )
        colours = torch.cat([F.avg_pool2d(guide, 2), self.textures(fine)], 1)
        cells = F.pixel_shuffle(self.cells(torch.cat([4 * height - 2, (high - low) / 5, hints], 1)), 2)
        votes = _colour_votes(_enlarged((8 * (height - 0.6)).sigmoid(), 4), colours)
        middle = self.middle(torch.cat([self.coarse(fine), cells, F.pixel_unshuffle(votes, 2)], 1))
        draft = middle[:, :1] + _enlarged(6 * height - 4, 2)
        middle = _enlarged(torch.cat([draft, middle[:, 1:]], 1), 2)
        last = self.last(torch.cat([fine, middle, _colour_votes(middle[:, :1].sigmoid(), colours)], 1))
        return _enlarged(middle[:, :1], 2) + F.pixel_shuffle(last, 2), draft
