"""What an Adapter is: the only code that knows a model family or a task."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from oddlens.errors import ModelError, unknown_name
from oddlens.evidence import Evidence
from oddlens.preprocess import Side

Task = Literal["pixels", "images", "boxes"]
Call = tuple[tuple[Any, ...], Any]


class Wiring(BaseModel):
    """Where a model's evidence is. It is found once, and saved with the monitor."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    family: Literal["heads", "own", "mask2former", "faster-rcnn", "detr"]
    task: Task
    heads: tuple[str, ...] = ()  # the layers whose outputs add up to the logits
    output: int | None = None  # which returned tensor holds the logits, if one does
    layers: tuple[str, ...] = ()
    multiple: Side = 1  # the model fails on sides that this does not divide
    stride: Side = 1  # the model ignores the rest of sides that this does not divide
    size: tuple[Side, Side] | None = None  # the only input size that the model takes


@dataclass(frozen=True)
class Output:
    """One forward pass. For a detector, `evidence` has a row for each of `boxes`, image after image."""

    evidence: Evidence
    logits: Tensor
    boxes: list[dict[str, Tensor]] | None = None


class Adapter:
    """Runs the model once, in evaluation mode, and leaves it as it was."""

    def __init__(self, model: nn.Module, wiring: Wiring) -> None:
        self.model, self.wiring = model, wiring

    def __call__(self, inputs: Tensor) -> Output:
        with evaluating(self.model):
            return self.run(inputs.to(*placement(self.model)))

    def run(self, inputs: Tensor) -> Output:
        raise NotImplementedError

    @contextmanager
    def keeping_every_box(self) -> Iterator[None]:
        """For a while, a detector drops no box for its low confidence."""
        yield


class OwnAdapter(Adapter):
    """For a model that says what its evidence is, through a method `evidence(inputs)`."""

    def run(self, inputs: Tensor) -> Output:
        evidence = self.model.evidence(inputs)  # type: ignore[operator]
        return Output(evidence, evidence.logits)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    weight = next(weights, torch.empty(0))
    return weight.device, weight.dtype


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ModelError(str(unknown_name("layer", name, dict(model.named_modules())))) from error


@contextmanager
def recording(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, Call]]:
    """The arguments and result of each module's last call, in the order of those calls."""
    calls: dict[str, Call] = {}

    def recorder(name: str) -> Any:
        def hook(_: nn.Module, arguments: tuple[Any, ...], result: Any) -> Any:
            calls.pop(name, None)
            calls[name] = arguments, result
            # The model goes on with a copy, in case it applies an activation in place.
            return result.clone() if isinstance(result, Tensor) else None

        return hook

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(recorder(name)))
        yield calls


def returned_tensors(result: Any) -> list[Tensor]:
    """The tensors in what a model returned, the likeliest to be its main output first."""
    if isinstance(result, Tensor):
        return [result]
    if not isinstance(result, Mapping | list | tuple):
        result = getattr(result, "__dict__", {})
    if isinstance(result, Mapping):
        result = [
            result[key] for key in sorted(result, key=lambda key: (key not in ("out", "logits"), "aux" in str(key)))
        ]
    return [tensor for part in result if isinstance(part, Tensor | list | tuple) for tensor in returned_tensors(part)]
