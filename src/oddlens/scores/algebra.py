"""Linear algebra that several scores share, on channel-first `[B,D,P]` tensors."""

import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.moments import noise_floor
from oddlens.products import project

__all__ = ["EPSILON", "channel_sum", "length", "principal_axes", "project", "unit"]
EPSILON = 1e-12


def channel_sum(columns: Tensor) -> Tensor:
    if torch.compiler.is_exporting() and columns.ndim == 3:
        # onnxruntime multiplies several times faster than it sums along a middle axis.
        return project(columns.new_ones(1, columns.shape[1]), columns)[:, 0]
    return columns.sum(1)


def length(columns: Tensor, spare: bool = False) -> Tensor:
    """`spare` columns may be overwritten, which leaves more of the cache for the rest."""
    reuse = spare and not columns.requires_grad and not torch.compiler.is_exporting()
    # Several times faster than `norm` along a middle axis. The floor keeps the gradient finite at zero.
    return channel_sum(columns.mul_(columns) if reuse else columns * columns).clamp_min(1e-30).sqrt()


def unit(columns: Tensor) -> Tensor:
    return columns / length(columns).unsqueeze(1)


def principal_axes(covariance: Tensor, rank: int | None, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The `rank` axes of largest variance `[rank,D]`, and all the others, from an exact decomposition.

    `rank` defaults to half of the width, at most `most`. The data must reach beyond those axes: otherwise what
    lies outside them is rounding noise.
    """
    variances, axes = torch.linalg.eigh(covariance)
    spanned = int((variances > noise_floor(len(variances)) * variances[-1]).sum())
    if rank is None:
        rank = min(len(variances) // 2, most or len(variances))
        rank = max(1, rank if rank < spanned else spanned // 2)
    if not 0 < rank < spanned:
        fix = f"choose a rank from 1 to {spanned - 1}" if spanned > 1 else "fit on more varied images"
        raise InputError(
            f"Cannot keep {rank} principal components: the {len(variances)} features span {spanned} dimensions "
            f"on the normal data, and some must be left over; {fix}."
        )
    return axes.T[-rank:].float().contiguous(), axes.T[:-rank].float().contiguous()
