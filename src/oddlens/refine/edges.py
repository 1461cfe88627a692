"""Steps that make a score map follow the edges of the picture."""

from typing import Any

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.refine.base import Refinement
from oddlens.refine.grids import area_mean, shifts

# No weight falls below exp(-this), so a colour unlike all its neighbours still has some.
_LEAST_EXPONENT = -60.0


def _colour_exponent(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    difference = first - second
    return (difference * difference).sum(1) * (-0.5 / sigma**2)


class GuidedUpsampling(Refinement):
    """Joint bilateral upsampling (Kopf et al., 2007) to one value for every `stride` pixels of the model's input.

    Each value is a mean of the 5x5 nearest cells, weighted by Gaussians of the difference in colour (`colour`, with
    RGB in 0..1) and of the distance (`spread`, in cells). A grid that is already finer keeps its size.
    """

    def __init__(self, stride: int = 3, colour: float = 0.1, spread: float = 1.2) -> None:
        super().__init__()
        if not (stride >= 1 and colour > 0 and spread > 0):
            raise InputError("Guided upsampling needs a stride, a colour and a spread above 0.")
        self.stride, self.colour, self.spread = stride, colour, spread

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        size: Any = [torch.sym_max(score.shape[1 + axis], image.shape[2 + axis] // self.stride) for axis in (0, 1)]
        (rows, down), (columns, across) = (_places(size[axis], score.shape[1 + axis], score) for axis in (0, 1))
        fine = area_mean(image, size)
        coarse = torch.cat([score[:, None], area_mean(fine, score.shape[1:])], 1)
        total = mass = score.new_zeros(())
        for y, x, shifted in shifts(coarse, 2):
            near = shifted.index_select(3, columns).index_select(2, rows)
            apart = ((down - y).square()[:, None] + (across - x).square()) * (-0.5 / self.spread**2)
            weight = (_colour_exponent(fine, near[:, 1:], self.colour) + apart).clamp_min(_LEAST_EXPONENT).exp()
            total, mass = total + weight * near[:, 0], mass + weight
        return total / mass


def _places(fine: int, coarse: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each fine cell, the coarse cell that holds it, and how many cells it lies from that one's centre."""
    halves = (2 * torch.arange(fine, device=like.device) + 1) * coarse
    cells = halves // (2 * fine)
    return cells, halves.to(like.dtype) / (2 * fine) - cells - 0.5


class CompactCRF(Refinement):
    """A Gaussian conditional random field over a 5x5 window of cells that are `gap` apart.

    It takes `rounds` mean-field steps on sum (x - score)^2 + `strength` / 24 * sum over pairs w (x - x')^2, where w is
    a Gaussian of the difference in colour. Scores spread within a surface and stop at its edges, at any scale of score.
    """

    def __init__(self, strength: float = 10.0, colour: float = 0.1, rounds: int = 3, gap: int = 1) -> None:
        super().__init__()
        if not (strength > 0 and colour > 0 and rounds >= 1 and gap >= 1):
            raise InputError("The CRF needs a strength, a colour, rounds and a gap above 0.")
        self.strength, self.colour, self.rounds, self.gap = strength, colour, rounds, gap

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        colours = area_mean(image, score.shape[1:])
        weights = [
            _colour_exponent(colours, other, self.colour).clamp_min(_LEAST_EXPONENT).exp() * (self.strength / 24)
            for other in self._neighbours(colours)
        ]
        field, mass = score, 1 + sum(weights)
        for _ in range(self.rounds):
            pulls = (
                weight * other[:, 0] for weight, other in zip(weights, self._neighbours(field[:, None]), strict=True)
            )
            field = (score + sum(pulls)) / mass
        return field

    def _neighbours(self, maps: Tensor) -> list[Tensor]:
        return [shifted for down, across, shifted in shifts(maps, 2, self.gap) if down or across]
