"""The monitor file: tensors and a JSON header. It holds no pickle, and names no code to import."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from oddlens import distributed
from oddlens.adapters import Wiring
from oddlens.decisions import Decision
from oddlens.errors import InputError, ModelError, NotFittedError, first_line
from oddlens.files import read_header, read_tensors, write_tensors
from oddlens.models.checkpoint import load_own_state, own_state
from oddlens.models.spec import load_published
from oddlens.monitor import Monitor
from oddlens.parts import Part, build, restore
from oddlens.preprocess import Preprocess
from oddlens.scores import Score


class ModelRecord(BaseModel):
    """`config` is there if the model is in the file, and `spec` if it is a published one."""

    model_config = ConfigDict(extra="forbid")

    name: str
    fingerprint: str
    config: dict[str, Any] | None = None
    spec: str | None = None


class Header(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: ModelRecord
    wiring: Wiring
    preprocess: Preprocess
    class_names: tuple[str, ...]
    scores: dict[str, dict[str, Any]] = Field(min_length=1)
    normal_range: tuple[float, float]
    decision: Decision | None
    halved: tuple[str, ...] = ()  # float32 tensors that are stored as float16, which holds them exactly


def fingerprint(model: nn.Module) -> str:
    """Of the weights' shapes and values, in order. Names are left out, so that wrapping a model changes nothing."""
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        if isinstance(tensor, Tensor):
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_monitor(monitor: Monitor, path: Path) -> None:
    if monitor.normal_range is None:
        raise NotFittedError("The monitor is not fitted: call fit with normal images before saving it.")
    model = monitor.model
    ours = isinstance(model, Part) and type(model).__module__.startswith("oddlens.")
    tensors = {f"scores.{name}": value for name, value in _together(monitor.scores).state_dict().items()}
    tensors |= {f"model.{name}": value for name, value in own_state(model).items()} if ours else {}
    tensors |= {} if monitor.region is None else {"region": monitor.region}
    halved = [
        name for name, value in tensors.items() if value.dtype == torch.float32 and value.half().float().equal(value)
    ]
    config = model.config() if ours and isinstance(model, Part) else None
    header = Header(
        model=ModelRecord(name=type(model).__name__, fingerprint=fingerprint(model), config=config, spec=monitor.spec),
        wiring=monitor.adapter.wiring,
        preprocess=monitor.preprocess,
        class_names=monitor.class_names,
        scores={name: score.config() for name, score in monitor.scores.items()},
        normal_range=monitor.normal_range,
        decision=monitor.decision,
        halved=tuple(halved),
    )
    tensors |= {name: tensors[name].half() for name in halved}
    if distributed.rank() == 0:
        write_tensors(path, "monitor", header.model_dump(mode="json"), tensors)


def read_monitor_header(path: Path) -> Header:
    try:
        return Header.model_validate(read_header(path, "monitor"))
    except ValidationError as error:
        raise _damaged(path, error) from error


def load_monitor(path: Path, model: nn.Module | None = None) -> Monitor:
    """`model` must be the one that was fitted on. It can be left out if the file holds it, or it is published."""
    header = read_monitor_header(path)
    _, stored = read_tensors(path, "monitor")
    tensors = {name: value.float() if name in header.halved else value for name, value in stored.items()}
    model = _own_model(path, header.model, tensors) if model is None else model
    if not isinstance(model, nn.Module) or fingerprint(model) != header.model.fingerprint:
        raise ModelError(f"{path} was fitted on other weights than this model's: give that model, or fit again.")
    scores = {name: build(config) for name, config in header.scores.items()}
    try:
        if not all(isinstance(score, Score) for score in scores.values()):
            raise RuntimeError("a score is of another kind")
        restore(_together(scores), _below("scores.", tensors))
    except RuntimeError as error:
        raise _damaged(path, error) from error
    monitor = Monitor(model, scores, preprocess=header.preprocess, class_names=header.class_names)
    monitor.wire(header.wiring)
    monitor.spec, monitor.normal_range, monitor.decision = header.model.spec, header.normal_range, header.decision
    monitor.region = tensors.get("region")
    return monitor


def _own_model(path: Path, record: ModelRecord, tensors: dict[str, Tensor]) -> nn.Module:
    if record.config is not None:
        model = build(record.config)
        load_own_state(model, _below("model.", tensors))
        return model.eval()
    if record.spec is not None:
        return load_published(record.spec).model
    raise ModelError(f"{path} does not hold its model ({record.name}): give it again, to load or with --model.")


def _together(scores: dict[str, Score]) -> nn.Module:
    return nn.ModuleList(scores.values())


def _below(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged ({first_line(error)}): copy or save it again.")
