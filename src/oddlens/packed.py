"""Matrices in few bits, laid out once for the CPU's kernels, and then used in many products."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


def _cpu_has(*features: str) -> bool:
    return torch.backends.mkldnn.is_available() and any(map(torch.cpu.get_capabilities().get, features))


def multiplies_bfloat16() -> bool:
    return _cpu_has("avx512_bf16")


def multiplies_bytes() -> bool:
    """Without VNNI, 8-bit products gain little, and their 16-bit sums can overflow."""
    return _cpu_has("avx512_vnni", "avx_vnni")


def _afterwards(gelu: bool) -> tuple[str, list[float], str]:
    return ("gelu", [], "none") if gelu else ("none", [], "")


def sigmoid_of_product(rows: Tensor, matrix: Tensor, shift: float) -> Tensor:
    """`(rows @ matrix.T + shift).sigmoid()` in one pass, rounded only at the end. Both must be contiguous."""
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, rows.new_full([len(matrix)], shift), "sigmoid", [], "")


class BFloat16Matrix:
    """A matrix `[O,D]`, from `blocks` of its rows."""

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat([*blocks]).bfloat16(), 512)

    def times(self, rows: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
        """`F.linear` of `rows [...,D]`, in bfloat16."""
        bias = None if bias is None else bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(rows.bfloat16(), self._packed, bias, *_afterwards(gelu))


class Int8Matrix:
    """A matrix `[O,D]`, from `blocks` of its rows. Each row is rounded to its own of `steps`."""

    def __init__(self, blocks: Iterable[Tensor]) -> None:
        steps, levels = [], []
        for block in blocks:
            steps.append(block.abs().amax(1).clamp_min(1e-12) / 127)
            levels.append((block / steps[-1][:, None]).round_().to(torch.int8))
        self.steps = torch.cat(steps)
        self._zeros = torch.zeros(len(self.steps), dtype=torch.int32)
        self._packed = torch.ops.onednn.qlinear_prepack(torch.cat(levels), None)

    @staticmethod
    def step_over(span: tuple[float, float]) -> float:
        """That of rows with these extremes. One level is spare, since zero must fall on a level."""
        return max(max(span[1], 0) - min(span[0], 0), 1e-12) / 254

    def times(self, rows: Tensor, span: tuple[float, float], bias: Tensor | None, gelu: bool = False) -> Tensor:
        """`F.linear` in float32, of `rows [N,D]` that lie within `span` and are rounded to 8 bits too."""
        step = self.step_over(span)
        zero = math.ceil(-min(span[0], 0) / step)
        levels = torch.add(zero + 0.5, rows, alpha=1 / step).to(torch.uint8)
        weights = self._packed, self.steps, self._zeros, bias
        return torch.ops.onednn.qlinear_pointwise(
            levels, step, zero, *weights, 1.0, 0, torch.float32, *_afterwards(gelu)
        )
