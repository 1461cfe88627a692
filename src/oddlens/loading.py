"""`oddlens.load`: a monitor from a file, an export or a built-in name."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from oddlens.distributed import pick_device
from oddlens.errors import InputError
from oddlens.models.backbone import Backbone
from oddlens.models.spec import load_model, published_name
from oddlens.monitor import Monitor, Scores
from oddlens.preprocess import Preprocess
from oddlens.runtime import ExportedMonitor
from oddlens.storage import load_monitor

BUILT_IN = Path(__file__).parent / "weights"
BACKBONE_INPUT = Preprocess(span=1050, enlarge=True, multiple=14)


def built_in_monitors() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.safetensors"))}


def locate(name: str | os.PathLike[str]) -> Path:
    """The file that a monitor's name or path stands for."""
    built_in = built_in_monitors()
    path = Path(name) if Path(name).is_file() else built_in.get(str(name))
    if path is None:
        raise InputError(
            f"No monitor at {name}: give a monitor file, an .onnx export, or one of {', '.join(built_in)}."
        )
    return path


def load(name: str | os.PathLike[str], model: nn.Module | str | None = None, *, device: str = "auto") -> Any:
    """A Monitor, or for an `.onnx` file an object that is called in the same way.

    `model` is the model that the monitor was fitted on, or its SPEC, where the file does not hold it.
    A model given as a module stays on its device; any other goes to `device`.
    """
    path = locate(name)
    if path.suffix.lower() == ".onnx":
        return ExportedMonitor(path, device)
    monitor = load_monitor(path, load_model(model).model if isinstance(model, str) else model)
    if not isinstance(model, nn.Module):
        monitor.model.to(pick_device(device))
    if path.parent == BUILT_IN:  # Their thresholds are measured to hold in int8.
        monitor.allow_int8(True)
    return monitor


def new_monitor(
    spec: str | None, score: Scores = "default", *, device: str = "auto", head: Sequence[str] = (), **settings: Any
) -> Monitor:
    """An unfitted monitor on the model that `spec` names, or on the frozen backbone alone.

    `settings` replace fields of the model's own `Preprocess`.
    """
    if spec is None:
        model: nn.Module = Backbone()
        preprocess, class_names = BACKBONE_INPUT, tuple[str, ...]()
    else:
        loaded = load_model(spec)
        model, preprocess, class_names = loaded.model, loaded.preprocess, loaded.class_names
    preprocess = Preprocess(**preprocess.model_dump(exclude_unset=True) | settings)
    monitor = Monitor(model.to(pick_device(device)), score, preprocess=preprocess, head=head, class_names=class_names)
    monitor.spec = None if spec is None else published_name(spec)
    return monitor
