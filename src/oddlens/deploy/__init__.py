"""`export`: one ONNX file from uint8 frames to score, classes, mask and alarm."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oddlens import distributed
from oddlens.adapters import placement
from oddlens.batches import batches, open_source
from oddlens.calibration import find_decision
from oddlens.deploy.assembly import assemble
from oddlens.deploy.checking import FLOAT_TOLERANCE, INT8_TOLERANCE, check, drawn_frames, trial_frames
from oddlens.deploy.quantising import quantise
from oddlens.deploy.tracing import quietly, trace
from oddlens.errors import InputError, NotFittedError
from oddlens.files import atomic_file
from oddlens.loading import built_in_monitors
from oddlens.models.backbone import Backbone
from oddlens.monitor import Monitor
from oddlens.progress import say
from oddlens.runtime import ExportedMonitor, ExportRecord
from oddlens.storage import read_monitor_header

_RANGE_FRAMES = 16


def export(monitor: Monitor, path: Path, *, int8: bool = False, normal: Any = None, every: int = 1) -> None:
    """The file is written only if it agrees with the library on frames that were not traced.

    `normal` frames join that check. With `int8` they also fix the ranges and set the threshold again, at the same
    budget, so they are read twice and should be frames that `fit` has not seen.
    """
    if monitor.normal_range is None:
        raise NotFittedError("The monitor is not fitted: call fit with normal images before exporting it.")
    if path.suffix.lower() != ".onnx":
        raise InputError(f"An export is recognised by its extension: name it {path.with_suffix('.onnx')}.")
    if distributed.world_size() > 1:
        raise InputError("An export is the work of one process: run it without torchrun.")
    if int8:
        _refuse_unsafe_int8(monitor, normal)
    record = ExportRecord(
        model=type(monitor.model).__name__,
        task=monitor.task,
        class_names=monitor.class_names,
        scores=tuple(monitor.scores),
        normal_range=monitor.normal_range,
        decision=monitor.decision,
        int8=int8,
    )
    real = [] if normal is None else _spread(open_source(normal, every=every))
    with _in_float32_on_cpu(monitor), atomic_file(path) as scratch:

        def written(stages: list[Any]) -> ExportedMonitor:
            scratch.write_bytes(assemble(stages, record))
            return ExportedMonitor(scratch, "cpu")

        say("Tracing the monitor.")
        example, trials = drawn_frames([0, 1], (226, 322)), trial_frames(monitor) + real[:1]
        stages = trace(monitor, record, example)
        if not check(monitor, written(stages), trials, FLOAT_TOLERANCE):
            # The detector found nothing, so a twin that keeps every box stands in for the check of its scores.
            with monitor.adapter.keeping_every_box():
                check(monitor, written(trace(monitor, record, example)), trials, FLOAT_TOLERANCE)
            written(stages)
        if not int8:
            return
        say("Quantising.")
        with quietly("quantise the model"):
            stages[1] = quantise(stages[1], [monitor.preprocess(frame).numpy() for frame in real])
        if monitor.decision and normal is not None:
            budget = monitor.decision.false_alarms, monitor.decision.per
            record.decision = find_decision(written(stages), open_source(normal, every=every), *budget)
        check(monitor, written(stages), real[:3] or [example], INT8_TOLERANCE)


def _refuse_unsafe_int8(monitor: Monitor, normal: Any) -> None:
    if monitor.task == "boxes":
        raise InputError("A detector cannot be exported with --int8, which would move its boxes: leave that out.")
    if isinstance(normal, Iterator):
        raise InputError("int8 reads the normal frames twice: give a folder, a Dataset or a list, not an iterator.")
    # The built-in thresholds are measured to hold in int8.
    shipped = [read_monitor_header(path).decision for path in built_in_monitors().values()]
    if normal is None and monitor.decision not in (None, *shipped):
        raise InputError("--int8 shifts the scores, so the threshold must be set again: give frames with --normal.")


def _spread(source: Any) -> list[Tensor]:
    """A few frames from all over `source`, in one pass."""
    kept, step = [], 1
    for place, batch in enumerate(batches(source, 1, "Reading normal frames")):
        if batch.pictures.dtype != torch.uint8:
            raise InputError("An export takes raw frames: give the normal ones as paths, PIL images or uint8 arrays.")
        kept += [batch.pictures] * (place % step == 0)
        if len(kept) == 2 * _RANGE_FRAMES:
            kept, step = kept[::2], 2 * step
    return kept


@contextmanager
def _in_float32_on_cpu(monitor: Monitor) -> Iterator[None]:
    backbones = {part: part.exact for part in monitor.model.modules() if isinstance(part, Backbone)}
    device, dtype = placement(monitor.model)
    for backbone in backbones:
        backbone.exact = True
    try:
        monitor.model.to("cpu", torch.float32 if dtype.itemsize < 4 else None)
        yield
    finally:
        monitor.model.to(device, dtype if dtype.itemsize < 4 else None)
        for backbone, exact in backbones.items():
            backbone.exact = exact
