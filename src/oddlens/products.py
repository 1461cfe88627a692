"""The matrix products that scores and the backbone spend their time in."""

import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SIDE = 64


def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In float32, oneDNN's product takes under half the time of torch's default on AMD processors."""
    if suits_onednn(matrix, rows) and min(*matrix.shape, rows.shape[-2]) >= _LEAST_SIDE:
        return _onednn(rows, matrix, bias)
    return F.linear(rows, matrix, bias)


def project(matrix: Tensor, columns: Tensor) -> Tensor:
    """`[O,D]` times `[B,D,P]`, as `[B,O,P]`."""
    if suits_onednn(matrix, columns):
        if min(*matrix.shape, columns.shape[2]) >= _LEAST_SIDE:
            return _onednn(columns.mT.flatten(0, 1), matrix).unflatten(0, (len(columns), -1)).mT
        if len(columns) == 1 and columns.shape[2] >= _LEAST_SIDE**2 and min(matrix.shape) >= 8:
            return _onednn(matrix, columns[0].T)[None]  # a small matrix is faster in the place of the rows
    if torch.compiler.is_exporting():
        return matrix @ columns  # onnxruntime would copy an expanded matrix
    return torch.bmm(matrix.expand(columns.shape[0], -1, -1), columns)


def transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`. A channel shuffle is the same move, and has a kernel that is twice as fast."""
    pixel = matrix.reshape(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, len(matrix)).reshape(matrix.shape[1], -1)


def _onednn(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    # A matrix with gaps in memory would get a kernel that is a thousand times slower.
    matrix = matrix if matrix.T.is_contiguous() else matrix.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")


def suits_onednn(matrix: Tensor, values: Tensor) -> bool:
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    training = torch.is_grad_enabled() and (matrix.requires_grad or values.requires_grad)
    plain = values.is_cpu and values.dtype == torch.float32 and not training
    return plain and len(values) > 0 and torch.backends.mkldnn.is_available()
