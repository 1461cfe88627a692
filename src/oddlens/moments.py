"""Means and covariances of many rows, a block at a time, so that no float64 copy of the rows exists."""

import torch
from torch import Tensor

from oddlens.products import project

_BLOCK = 1024
# Wider features are multiplied in float32 within a block, which is several times faster, and summed in float64.
_FLOAT64_WIDTH = 128


def noise_floor(width: int) -> float:
    """The share of a covariance's largest eigenvalue below which another is only rounding."""
    return 1e-10 if width <= _FLOAT64_WIDTH else 1e-7


def _blocks(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.split(_BLOCK if rows.shape[1] > _FLOAT64_WIDTH else 8 * _BLOCK)


def _working_type(rows: Tensor) -> torch.dtype:
    return torch.float32 if rows.shape[1] > _FLOAT64_WIDTH else torch.float64


def column_mean(rows: Tensor) -> Tensor:
    sums = [block.sum(0, dtype=_working_type(rows)) for block in _blocks(rows)]
    return torch.stack(sums).double().sum(0) / len(rows)


def moments(rows: Tensor, mean: Tensor, others: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The covariance of `rows [N,D]`, and that of `others [N,C]` with them, in float64."""
    others = rows[:, :0] if others is None else others
    width, dtype, blocks = rows.shape[1], _working_type(rows), _blocks(rows)
    centre, other_centre = mean.to(dtype), column_mean(others).to(dtype)
    total = mean.new_zeros(width + others.shape[1], width)
    for block, other in zip(blocks, others.split(len(blocks[0])), strict=True):
        both = torch.cat([block.to(dtype), other], 1).sub_(torch.cat([centre, other_centre]))
        flipped = both.T.contiguous()
        # The covariance is symmetric, so only the strips on and below its diagonal are worked out.
        for start in range(0, width, _FLOAT64_WIDTH):
            strip = slice(start, min(start + _FLOAT64_WIDTH, width))
            total[start:, strip] += project(flipped[strip], flipped[start:].T[None])[0].T
    total /= len(rows)
    return total[:width].tril() + total[:width].tril(-1).T, total[width:]


def solve(covariance: Tensor, cross: Tensor) -> Tensor:
    """`cross` times the pseudo-inverse of `covariance`. The Cholesky factor is a quicker way where it is sound."""
    floor = noise_floor(len(covariance))
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed and factor.diagonal().square().min() > 1e3 * floor * covariance.diagonal().max():
        return torch.cholesky_solve(cross.T, factor).T
    return cross @ torch.linalg.pinv(covariance, hermitian=True, rtol=floor)
