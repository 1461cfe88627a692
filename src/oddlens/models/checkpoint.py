"""What `oddlens train` saves: a model's configuration and weights, its preprocessing and its class names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from oddlens.errors import InputError, ModelError, first_line
from oddlens.files import read_tensors, write_tensors
from oddlens.parts import Part, build
from oddlens.preprocess import Preprocess


@dataclass(frozen=True)
class Checkpoint:
    model: nn.Module
    preprocess: Preprocess
    class_names: tuple[str, ...] = ()


class _Header(BaseModel):
    model: dict[str, Any]
    preprocess: Preprocess
    class_names: tuple[str, ...]


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """`state_dict` without the modules marked `pretrained`, whose constructors fetch their weights."""
    fetched = tuple(
        f"{name}." if name else "" for name, part in model.named_modules() if getattr(part, "pretrained", None) is True
    )
    return {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(fetched)}


def load_own_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """The inverse of `own_state`. Every tensor must be there, in the right shape."""
    expected = own_state(model)
    for name in sorted(expected.keys() | state.keys()):
        if name not in state or name not in expected or state[name].shape != expected[name].shape:
            raise ModelError(f"The saved weights do not fit {type(model).__name__} at {name!r}: save the file again.")
    model.load_state_dict(state, strict=False)


def save_checkpoint(path: Path | str, checkpoint: Checkpoint) -> None:
    model = checkpoint.model
    if not isinstance(model, Part):
        raise ModelError(f"Cannot save {type(model).__name__} without its code: subclass oddlens.parts.Part.")
    header = _Header(model=model.config(), preprocess=checkpoint.preprocess, class_names=checkpoint.class_names)
    write_tensors(Path(path), "checkpoint", header.model_dump(mode="json"), own_state(model))


def load_checkpoint(path: Path | str) -> Checkpoint:
    """The model comes back on the CPU, in evaluation mode."""
    fields, state = read_tensors(Path(path), "checkpoint")
    try:
        header = _Header.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path} has a damaged header ({first_line(error)}): copy or save it again.") from error
    model = build(header.model)
    load_own_state(model, state)
    return Checkpoint(model.eval(), header.preprocess, header.class_names)
