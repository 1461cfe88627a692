"""The matrix product that scores spend their time in."""

import torch
from torch import Tensor


def project(matrix: Tensor, columns: Tensor) -> Tensor:
    """`[O,D]` times `[B,D,P]`, as `[B,O,P]`."""
    if torch.compiler.is_exporting() or not _suits_onednn(matrix, columns):
        return torch.bmm(matrix.expand(columns.shape[0], -1, -1), columns)
    # oneDNN's product takes under half the time of torch's default on AMD processors.
    rows = columns.mT.flatten(0, 1)
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, None, "none", [], "").unflatten(0, (len(columns), -1)).mT


def _suits_onednn(matrix: Tensor, columns: Tensor) -> bool:
    large = min(*matrix.shape, columns.shape[2]) >= 64 and len(columns) > 0
    training = torch.is_grad_enabled() and (matrix.requires_grad or columns.requires_grad)
    plain = columns.is_cpu and columns.dtype == torch.float32 and not training
    return large and plain and torch.backends.mkldnn.is_available()
