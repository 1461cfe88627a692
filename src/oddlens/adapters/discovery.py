"""Finding out, by running a model on noise, what it does and which input sizes it takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oddlens.adapters.base import Adapter, OwnAdapter, Wiring, evaluating, placement, returned_tensors
from oddlens.adapters.boxes import DetrAdapter, FasterRCNNAdapter, find_roi_heads
from oddlens.adapters.heads import HeadAdapter, find_heads
from oddlens.adapters.masks import Mask2FormerAdapter
from oddlens.errors import ModelError, OddlensError, first_line

_FAMILIES: dict[str, type[Adapter]] = {
    "heads": HeadAdapter,
    "own": OwnAdapter,
    "mask2former": Mask2FormerAdapter,
    "faster-rcnn": FasterRCNNAdapter,
    "detr": DetrAdapter,
}
# Between them, every usual stride divides one of these.
_PROBE_SIDES = (224, 256)
_MULTIPLES = (1, 2, 4, 8, 14, 16, 32, 64, 128)
_REFUSALS = (RuntimeError, ValueError, AssertionError, IndexError)
Size = tuple[int, int]


def make_adapter(model: nn.Module, wiring: Wiring) -> Adapter:
    return _FAMILIES[wiring.family](model, wiring)


def discover(
    model: nn.Module, size: Size, channels: int = 3, heads: Sequence[str] = (), with_layers: bool = False
) -> Adapter:
    """`size` is that of a real input, for a model that takes no other."""
    if find_roi_heads(model) is not None:
        return make_adapter(model, Wiring(family="faster-rcnn", task="boxes"))
    if hasattr(model, "class_labels_classifier") and hasattr(model, "bbox_predictor"):
        return make_adapter(model, Wiring(family="detr", task="boxes"))
    if type(model).__name__ == "Mask2FormerForUniversalSegmentation":
        return make_adapter(model, Wiring(family="mask2former", task="pixels", multiple=32))

    def noise(size: Size) -> Tensor:
        return torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0)).to(*placement(model))

    with torch.no_grad(), evaluating(model):
        own = callable(getattr(model, "evidence", None)) and not heads
        if own and isinstance(stride := getattr(model, "stride", None), int):
            return make_adapter(model, Wiring(family="own", task="pixels", multiple=stride))
        probe = _working_size(model, noise, [*((side, side) for side in _PROBE_SIDES), size])
        if own:
            dense = OwnAdapter(model, Wiring(family="own", task="images"))(noise(probe)).logits.ndim == 4
            wiring = Wiring(family="own", task="pixels" if dense else "images")
        else:
            wiring = find_heads(model, noise(probe), heads, with_layers)
        adapter = make_adapter(model, wiring)
        return make_adapter(model, wiring.model_copy(update=_size_rules(adapter, noise, probe)))


def _working_size(model: nn.Module, noise: Callable[[Size], Tensor], sizes: list[Size]) -> Size:
    problem = "its output is not one per image"
    for size in sizes:
        try:
            # A `view(-1, ...)` turns an input of the wrong size into a batch instead of an error.
            if all(len(tensor) == 1 for tensor in returned_tensors(model(noise(size)))[:1] if tensor.ndim):
                return size
        except (*_REFUSALS, TypeError) as error:
            problem = first_line(error)
    raise ModelError(
        f"{type(model).__name__} fails on a {sizes[-1][0]}x{sizes[-1][1]} input ({problem}): it must take one "
        "[B,3,H,W] tensor. If it needs one size, give that with Preprocess(size=...) or --size."
    )


def _size_rules(adapter: Adapter, noise: Callable[[Size], Tensor], probe: Size) -> dict[str, Any]:
    @functools.cache
    def grid(side: int) -> int | None:
        """The width of the feature grid for a square input, or None if the model refuses it."""
        try:
            evidence = adapter(noise((side, side))).evidence
        except (*_REFUSALS, OddlensError):
            return None
        return evidence.features.shape[-1] if len(evidence) == 1 else None

    side = probe[0]
    if side not in _PROBE_SIDES or probe[1] != side:
        return {"size": probe}
    multiple = next((step for step in _MULTIPLES if side % step == 0 and grid(side - step)), None)
    # A classifier that flattens its last map takes sizes close to its own, and no others.
    if multiple is None or (adapter.wiring.task == "images" and not grid(side // 2 // multiple * multiple)):
        return {"size": probe}
    if adapter.wiring.task == "images":
        return {"multiple": multiple}
    full, less = grid(side) or side, grid(side - multiple) or side
    stride = side // full if less < full and side % full == 0 and side // full % multiple == 0 else multiple
    return {"multiple": multiple, "stride": stride}
