"""Segmenters and classifiers: the features are what enters the last layer, and the logits what leaves it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.adapters.base import Adapter, Call, Output, Task, Wiring, recording, returned_tensors, submodule
from oddlens.errors import ModelError
from oddlens.evidence import Evidence

_HEAD_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_ACTIVATIONS = (torch.sigmoid, lambda z: z.softmax(1), lambda z: z.log_softmax(1), F.logsigmoid)
_UPSAMPLINGS = (("bilinear", False), ("bilinear", True), ("nearest", None), ("bicubic", False))
_EXTRA_LAYERS = 3
_ROUNDING = 1e-6


class HeadAdapter(Adapter):
    def run(self, inputs: Tensor) -> Output:
        wiring = self.wiring
        modules = {name: submodule(self.model, name) for name in (*wiring.heads, *wiring.layers)}
        with recording(modules) as calls:
            result = self.model(inputs)
        dense = wiring.task == "pixels"
        parts = [_laid_out(modules[name], calls[name], inputs, dense) for name in wiring.heads]
        # Scores are taken on the features' own grid: upsampled logits cancel at class borders.
        grid = parts[0][0].shape[2:]
        features = parts[0][0] if len(parts) == 1 else torch.cat([_resized(part, grid) for part, _ in parts], 1)
        logits = functools.reduce(torch.add, [_resized(part, grid) for _, part in parts])
        answer = logits if wiring.output is None else returned_tensors(result)[wiring.output]
        layers = tuple(_pooled(returned_tensors(calls[name][1])[0]) for name in wiring.layers)
        return Output(Evidence(features, _two_sided(logits), layers), _two_sided(answer))


def _two_sided(logits: Tensor) -> Tensor:
    """One sigmoid logit z as (-z/2, z/2): the same probabilities, and a sure "no" is as familiar as a sure "yes"."""
    return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits


def _resized(tensor: Tensor, grid: Sequence[int]) -> Tensor:
    return tensor if tensor.shape[2:] == grid else F.interpolate(tensor, grid, mode="bilinear")


def _pooled(tensor: Tensor) -> Tensor:
    """`[B,D]` from a map `[B,D,H,W]` or from tokens `[B,N,D]`."""
    return tensor.mean((2, 3)) if tensor.ndim == 4 else tensor.mean(1) if tensor.ndim == 3 else tensor


def _laid_out(module: nn.Module, call: Call, inputs: Tensor, dense: bool) -> tuple[Tensor, Tensor]:
    """A head's input and output, as `[B,D,h,w]` if `dense` and `[B,D]` if not."""

    def arrange(tensor: Tensor) -> Tensor:
        if isinstance(module, nn.Linear) and tensor.ndim == 4:
            tensor = tensor.movedim(-1, 1)
        if not dense:
            return _pooled(tensor)
        if tensor.ndim == 3:
            stride = round((inputs.shape[2] * inputs.shape[3] / tensor.shape[1]) ** 0.5)
            return tensor.mT.unflatten(2, (round(inputs.shape[2] / stride), -1))
        return tensor

    return arrange(returned_tensors(call[0])[0]), arrange(returned_tensors(call[1])[0])


def find_heads(model: nn.Module, inputs: Tensor, named: Sequence[str], with_layers: bool) -> Wiring:
    """The layer, or pair of layers, whose output rebuilds what the model returns. Named ones are taken as given."""
    candidates = {name: submodule(model, name) for name in named} or {
        name: module for name, module in model.named_modules() if isinstance(module, _HEAD_TYPES)
    }
    blocks = _blocks(model) if with_layers else {}
    with recording(candidates | blocks) as calls:
        returned = returned_tensors(model(inputs))
    if missing := [name for name in named if name not in calls]:
        raise ModelError(f"The layer {missing[0]!r} does not run in evaluation mode: name the main head.")
    if not all(tensor.isfinite().all() for tensor in returned):
        raise ModelError("The model's output holds NaN or infinity: check its weights.")
    answers = [(i, t) for i, t in enumerate(returned) if t.ndim in (2, 4) and t.is_floating_point()]

    def wired(heads: Sequence[str], dense: bool, output: int | None) -> Wiring:
        earlier = [name for name in calls if name in blocks and not any(h.startswith(name + ".") for h in heads)]
        layers = () if dense else tuple(earlier[-_EXTRA_LAYERS:])
        task: Task = "pixels" if dense else "images"
        return Wiring(family="heads", task=task, heads=tuple(heads), output=output, layers=layers)

    for index, answer in answers:
        dense = answer.ndim == 4
        logits = dict(_with_classes_of(answer, candidates, calls, inputs))
        # Later layers come first, so that they win a tie.
        singles, pairs = combinations(reversed(logits), 1), combinations(list(logits)[-4:], 2)
        groups = [tuple(named)] * (set(named) <= set(logits)) if named else [*singles, *pairs]
        fits = {group: _misfit([logits[name] for name in group], answer) for group in groups}
        heads = min(fits, key=lambda group: max(fits[group][0], _ROUNDING), default=None)
        if heads and fits[heads][0] <= max(1e-3, 8 * torch.finfo(answer.dtype).eps):
            finest_first = sorted(heads, key=lambda name: -logits[name].numel())
            return wired(finest_first, dense, None if fits[heads][1] else index)
    if named:
        shape = returned_tensors(calls[named[0]][1])[0].shape
        return wired(named, answers[0][1].ndim == 4 if answers else len(shape) == 4, None)
    last = [name for name in calls if name in candidates][-1:]
    raise ModelError(
        f"Found no head in {type(model).__name__}: no convolution or linear layer rebuilds its output. "
        f"Name the layer that gives the logits with head= or --head{f', such as {last[0]!r}' if last else ''}."
    )


def _with_classes_of(
    answer: Tensor, candidates: dict[str, nn.Module], calls: dict[str, Call], inputs: Tensor
) -> Iterator[tuple[str, Tensor]]:
    for name in filter(candidates.__contains__, calls):
        try:
            _, logits = _laid_out(candidates[name], calls[name], inputs, answer.ndim == 4)
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue  # tokens that form no grid
        if logits.ndim == answer.ndim and logits.shape[:2] == answer.shape[:2]:
            yield name, logits.float()


def _misfit(parts: list[Tensor], answer: Tensor) -> tuple[float, bool]:
    """The least relative error with which `parts` add up to `answer`, and whether that took an activation."""
    answer = answer.float()
    finest = max(parts, key=Tensor.numel).shape[2:]
    logits = functools.reduce(torch.add, [_resized(part, finest) for part in parts])
    upsamplings: list[Callable[[Tensor], Tensor]] = [
        functools.partial(F.interpolate, size=answer.shape[2:], mode=mode, align_corners=corners)
        for mode, corners in _UPSAMPLINGS
        if logits.shape != answer.shape
    ] or [torch.clone]

    def error(rebuilt: Tensor) -> float:
        return float((rebuilt - answer).abs().max() / answer.abs().max().clamp_min(1e-30))

    plain = min(error(up(logits)) for up in upsamplings)
    if plain <= _ROUNDING:
        return plain, False
    activated = min(min(error(act(up(logits))), error(up(act(logits)))) for up in upsamplings for act in _ACTIVATIONS)
    return min((plain, False), (activated, True))


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated blocks: members of a Sequential or ModuleList that have weights."""
    blocks: dict[str, nn.Module] = {}
    for name, parent in model.named_modules():
        inside = any(name == block or name.startswith(block + ".") for block in blocks)
        if isinstance(parent, nn.Sequential | nn.ModuleList) and not inside:
            members = {f"{name}.{key}".lstrip("."): child for key, child in parent.named_children()}
            blocks |= {key: child for key, child in members.items() if next(child.parameters(), None) is not None}
    return blocks
