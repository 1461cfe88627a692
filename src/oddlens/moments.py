"""Means and covariances of many rows, in float64, a block at a time, so that no copy of the rows exists."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.products import linear, transposed

_BLOCK = 2000
# Wider features are multiplied in float32 within a block, which is several times faster, and summed in float64.
_FLOAT64_WIDTH = 128
_STRIP = 128


def noise_floor(width: int) -> float:
    """The share of a covariance's largest eigenvalue below which another is only rounding."""
    return 1e-10 if width <= _FLOAT64_WIDTH else 1e-7


def _working_type(rows: Tensor) -> torch.dtype:
    return torch.float32 if rows.shape[1] > _FLOAT64_WIDTH else torch.float64


def _centred_blocks(*parts: tuple[Tensor, Tensor]) -> Iterator[Tensor]:
    """Each part's rows less its mean, side by side. A block is overwritten by the next, as new memory is slow."""
    first, widths = parts[0][0], [len(mean) for _, mean in parts]
    scratch = torch.empty(min(_BLOCK, len(first)), sum(widths), dtype=_working_type(first))
    for start in range(0, len(first), _BLOCK):
        block = scratch[: len(first) - start]
        for (rows, mean), columns in zip(parts, block.split(widths, 1), strict=True):
            torch.sub(rows[start : start + _BLOCK], mean.to(block.dtype), out=columns)
        yield block


def column_mean(rows: Tensor) -> Tensor:
    sums = [block.sum(0, dtype=_working_type(rows)) for block in rows.split(_BLOCK)]
    return torch.stack(sums).double().sum(0) / len(rows)


def covariance(rows: Tensor, mean: Tensor, *others: Tensor) -> Tensor:
    """`[D,D]` of `rows [N,D]`, and below it `[C,D]` of any `others [N,C]` with them."""
    width = len(mean)
    total = mean.new_zeros(width + sum(other.shape[1] for other in others), width)
    for block in map(transposed, _centred_blocks((rows, mean), *((other, column_mean(other)) for other in others))):
        # It is symmetric, so only the strips on and below its diagonal are worked out.
        for start in range(0, width, _STRIP):
            strip = slice(start, min(start + _STRIP, width))
            total[start:, strip] += linear(block[start:], block[strip])
    total[:width] = total[:width].tril() + total[:width].tril(-1).T
    return total / len(rows)


def group_offsets(rows: Tensor, mean: Tensor, groups: Tensor, counts: Tensor) -> Tensor:
    """`[G,D]`: each group's mean less `mean`. `groups [N]` are numbered from 0, and have `counts [G]` rows."""
    total = mean.new_zeros(len(counts), len(mean))
    for block, members in zip(_centred_blocks((rows, mean)), groups.split(_BLOCK), strict=True):
        ordered, places = members.sort()
        total += F.embedding_bag(places, block, torch.searchsorted(ordered, torch.arange(len(counts))), mode="sum")
    return total / counts[:, None]


def solve(covariance: Tensor, cross: Tensor) -> Tensor:
    """`cross` times the pseudo-inverse of `covariance`. The Cholesky factor is a quicker way where it is sound."""
    floor = noise_floor(len(covariance))
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed and factor.diagonal().square().min() > 1e3 * floor * covariance.diagonal().max():
        return torch.cholesky_solve(cross.T, factor).T
    return cross @ torch.linalg.pinv(covariance, hermitian=True, rtol=floor)


def whitening(covariance: Tensor, floor: float) -> Tensor:
    """A matrix that turns `covariance` into the identity, with variances below `floor` taken as `floor`."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed:
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=factor.dtype), upper=False)
        # This sum is that of the inverse variances, so no variance is near the floor and no axes are needed.
        if inverse.square().sum() * floor < 1:
            return inverse
    variances, axes = torch.linalg.eigh(covariance)
    return axes.T / variances.clamp_min(floor).sqrt()[:, None]
