"""Running an exported monitor with onnxruntime, behind the same calls as a Monitor."""

import copy
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from oddlens.adapters import Task
from oddlens.decisions import Decision, Signs
from oddlens.distributed import pick_device
from oddlens.errors import InputError, ModelError, first_line
from oddlens.files import FORMAT, require_format
from oddlens.result import Result
from oddlens.watcher import Watcher, peaks

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "mps": "CoreMLExecutionProvider", "cpu": "CPUExecutionProvider"}


class ExportRecord(BaseModel):
    """The ONNX file's metadata entry `oddlens`."""

    model_config = ConfigDict(extra="forbid")

    format: int = FORMAT
    model: str
    task: Task
    class_names: tuple[str, ...]
    scores: tuple[str, ...]
    normal_range: tuple[float, float]
    decision: Decision | None
    int8: bool

    @property
    def score_outputs(self) -> dict[str, str]:
        """The graph's output for each score."""
        return {name: f"score.{name}" if place else "score" for place, name in enumerate(self.scores)}


class _Version(BaseModel):
    format: int


def open_session(graph: bytes, device: str = "cpu", threads: int | None = None) -> Any:
    """`auto` takes the accelerator only if this build of onnxruntime can drive it."""
    import onnxruntime

    target = pick_device(device)
    provider = _PROVIDERS.get(target.type)
    if provider not in onnxruntime.get_available_providers():
        if device != "auto":
            raise InputError(f"This onnxruntime cannot run on {device}: install onnxruntime-gpu, or use the CPU.")
        provider = _PROVIDERS["cpu"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
    # Threads that spin between frames would take the cores from decoding and writing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    settings = {"device_id": target.index or 0} if provider == _PROVIDERS["cuda"] else {}
    return onnxruntime.InferenceSession(graph, options, [(provider, settings)])


class ExportedMonitor(Watcher):
    """It takes pictures only, not float tensors, since the preprocessing is in the graph."""

    def __init__(self, path: Path, device: str = "auto") -> None:
        try:
            # From bytes, so that the file cannot point at weights in other files.
            self._graph = path.read_bytes()
            self.session = open_session(self._graph, device)
            text = self.session.get_modelmeta().custom_metadata_map["oddlens"]
            require_format(path, _Version.model_validate_json(text).format)
            self.record = ExportRecord.model_validate_json(text)
        except (InputError, OSError):
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            reason = "no valid oddlens metadata" if isinstance(error, KeyError | ValidationError) else first_line(error)
            raise InputError(
                f"{path} is not an oddlens export, or is cut short ({reason}): export it again."
            ) from error
        self.class_names, self.normal_range = self.record.class_names, self.record.normal_range
        self.decision = self.record.decision
        self._lane_sessions: dict[int, Any] = {}

    @property
    def task(self) -> Task:
        return self.record.task

    def for_lane(self, threads: int) -> Watcher | None:
        if self.session.get_providers() != [_PROVIDERS["cpu"]]:
            return None
        if threads not in self._lane_sessions:
            self._lane_sessions[threads] = open_session(self._graph, "cpu", threads)
        twin = copy.copy(self)
        twin.session = self._lane_sessions[threads]
        return twin

    def outputs(self, pictures: Tensor) -> dict[str, Tensor]:
        """Every output of the graph, by name."""
        if pictures.dtype != torch.uint8:
            raise InputError("An export preprocesses by itself: give it paths, PIL images or uint8 arrays.")
        try:
            values = self.session.run(None, {"image": pictures.cpu().contiguous().numpy()})
        except Exception as error:
            raise ModelError(
                f"The export fails on frames of shape {tuple(pictures.shape)} ({first_line(error)[:200]}): "
                "fit the monitor with a fixed --size, and export it again."
            ) from error
        return {each.name: torch.from_numpy(v) for each, v in zip(self.session.get_outputs(), values, strict=True)}

    def respond(self, pictures: Tensor) -> Result:
        if self.task == "boxes" and len(pictures) > 1:
            return Result.join([self.respond(picture[None]) for picture in pictures])
        outputs = self.outputs(pictures)
        scores: dict[str, Any] = {name: outputs[output] for name, output in self.record.score_outputs.items()}
        watched: Any = outputs.get("watched", outputs["score"])
        prediction: Any = outputs["classes"].long() if "classes" in outputs else None
        if self.task == "boxes":
            scores, watched = {name: [score] for name, score in scores.items()}, [watched]
            prediction = [{"boxes": outputs["boxes"], "labels": prediction, "scores": outputs["confidence"]}]
        signs = Signs(*(outputs[name] for name in Signs._fields))
        if self.region is not None:
            watched = self.within_region(watched, prediction, (pictures.shape[1], pictures.shape[2]))
            signs = signs._replace(peak=peaks(watched) + 0 * signs.peak)
        return Result(scores, prediction, None, None, signs, watched)
