"""The number types that a frozen vision transformer multiplies in, and its layers for each."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

from oddlens.packed import BFloat16Matrix, Int8Matrix, multiplies_bfloat16, multiplies_bytes, sigmoid_of_product
from oddlens.products import linear

_ATTENTION_WEIGHTS = 1_200_000  # at a time
# Against centred keys a query's largest logit is at least 0, so this shift cannot make all its weights vanish.
_LOGIT_ROOM = 64.0
# Between these totals no weight that matters has underflowed, and the sigmoid is exp to within bfloat16's rounding.
_FAINTEST, _SIGMOID_IS_EXP = 2**-100, 2**-9
_ENGINE = ContextVar("engine", default=torch.float32)
# Kept outside the layers, which must stay fit to copy and to save.
_PACKED = WeakTensorKeyDictionary()


def fastest_engine(device: torch.device, allow_int8: bool = False) -> torch.dtype:
    """Where bfloat16 is fast, int8 is no faster: finding ranges and rounding take what its products save."""
    if device.type != "cpu":
        return torch.float16 if device.type == "cuda" else torch.float32
    if multiplies_bfloat16():
        return torch.bfloat16
    return torch.int8 if allow_int8 and multiplies_bytes() else torch.float32


@contextmanager
def running_on(engine: torch.dtype, device: torch.device) -> Iterator[None]:
    if engine == torch.float32:
        yield
        return
    token = _ENGINE.set(engine)
    try:
        with nullcontext() if engine == torch.int8 else torch.autocast(device.type, engine):
            yield
    finally:
        _ENGINE.reset(token)


def speed_up(blocks: Any) -> None:
    """Swaps the layers of timm's `blocks` for equal, faster ones."""
    from timm.layers import Mlp

    for layer in blocks.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _Linear
    for block in blocks:
        block.attn, mlp = _Attention(block.attn), block.mlp
        if type(mlp) is Mlp and type(mlp.act) is nn.GELU and mlp.act.approximate == "none":
            cast(_Linear, mlp.fc1).then_gelu, mlp.act = True, nn.Identity()


class _Linear(nn.Linear):
    then_gelu = False  # A packed product applies it on the way out, for next to nothing.

    def forward(self, rows: Tensor) -> Tensor:
        engine = _ENGINE.get()
        frozen = not (self.weight.requires_grad or rows.requires_grad or torch.jit.is_tracing())
        if frozen and engine == torch.bfloat16:
            return self._packed(BFloat16Matrix).times(rows, self.bias, self.then_gelu)
        if frozen and engine == torch.int8 and rows.dtype == torch.float32:
            # A frame has a range of its own, so that its scores do not depend on its neighbours in the batch.
            spans = [(float(low), float(high)) for low, high in map(torch.aminmax, rows)]
            if spans and math.isfinite(sum(map(sum, spans))):
                matrix = self._packed(Int8Matrix)
                frames = [matrix.times(*each, self.bias, self.then_gelu) for each in zip(rows, spans, strict=True)]
                return torch.stack(frames) if len(frames) > 1 else frames[0][None]
        products = linear(rows, self.weight, self.bias)
        return F.gelu(products) if self.then_gelu else products

    def _packed(self, kind: type[BFloat16Matrix | Int8Matrix]) -> Any:
        weight = self.weight
        # The version misses a change made through `.data`, which a few of the values show.
        state = kind, weight[0, :8].tolist(), None if weight.is_inference() else weight._version
        if _PACKED.get(weight, (None,))[0] != state:
            _PACKED[weight] = state, kind([weight.data.float()])
        return _PACKED[weight][1]


class _Attention(nn.Module):
    """timm's attention. On a CPU, plain products that fit the cache take about half of the fused kernel's time."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, tokens: Tensor, **masks: Any) -> Tensor:
        layer, exporting = self.attention, torch.compiler.is_exporting()
        if not tokens.is_cpu or torch.jit.is_tracing():
            return layer(tokens, **masks)
        heads = layer.qkv(tokens).unflatten(-1, (3 * layer.num_heads, -1)).transpose(1, 2)
        query, key, value = heads.split(layer.num_heads, 1)
        query, key = layer.q_norm(query) * layer.scale, layer.k_norm(key)
        if exporting:
            attended = ((query @ key.mT).softmax(-1) @ value).transpose(1, 2).flatten(2)
        else:
            # Centring the keys changes no weight, and keeps the logits small, where bfloat16 is finer.
            key, value = (key - key.mean(2, keepdim=True)).contiguous(), value.contiguous()
            frames = zip(query.contiguous(), key, value, strict=True)
            attended = torch.stack([torch.cat([*map(_attend, *frame)], -1) for frame in frames])
        return layer.proj(layer.norm(attended))


def _attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    parts = queries.tensor_split(1 + len(queries) * len(keys) // _ATTENTION_WEIGHTS)
    attended = [_attend_part(part, keys, values) for part in parts]
    return torch.cat(attended) if len(parts) > 1 else attended[0]


def _attend_part(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.dtype == _ENGINE.get() == torch.bfloat16 and not queries.requires_grad:
        # Far below zero a sigmoid is exp, and the product applies it as it goes: softmax needs no pass of its own.
        weights = sigmoid_of_product(queries, keys, -_LOGIT_ROOM)
        totals = weights.sum(1, keepdim=True)
        least, most = map(float, totals.aminmax())
        if least > _FAINTEST and most < _SIGMOID_IS_EXP:
            return F.linear(weights, values.T) / totals
    return linear(linear(queries, keys).softmax(-1), values.T)
