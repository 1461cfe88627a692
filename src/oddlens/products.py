"""The matrix products that scores and the backbone spend their time in."""

import torch
from torch import Tensor
from torch.nn import functional as F


def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In float32, oneDNN's product takes under half the time of torch's default on AMD processors."""
    if _suits_onednn(matrix, rows, rows.shape[-2]):
        return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
    return F.linear(rows, matrix, bias)


def project(matrix: Tensor, columns: Tensor) -> Tensor:
    """`[O,D]` times `[B,D,P]`, as `[B,O,P]`."""
    if _suits_onednn(matrix, columns, columns.shape[2]):
        return linear(columns.mT.flatten(0, 1), matrix).unflatten(0, (len(columns), -1)).mT
    return torch.bmm(matrix.expand(columns.shape[0], -1, -1), columns)


def _suits_onednn(matrix: Tensor, values: Tensor, count: int) -> bool:
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    large = min(*matrix.shape, count) >= 64 and len(values) > 0
    training = torch.is_grad_enabled() and (matrix.requires_grad or values.requires_grad)
    plain = values.is_cpu and values.dtype == torch.float32 and not training
    return large and plain and torch.backends.mkldnn.is_available()
