"""The Monitor: preprocessing, an adapter, named scores and a threshold. It is what is fitted, saved and exported."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens import distributed
from oddlens.adapters import Adapter, Output, Task, discover, make_adapter, placement
from oddlens.adapters.base import Wiring
from oddlens.adapters.conventions import complete, names_by_label, published_classes, published_settings
from oddlens.adapters.twins import twins
from oddlens.batches import batch_pixels, batches, open_source
from oddlens.calibration import find_decision
from oddlens.data.splits import Split
from oddlens.decisions import Signs, Unit, detail
from oddlens.errors import InputError, ModelError, NotFittedError, OddlensError, first_line
from oddlens.fitting import offer
from oddlens.models.backbone import Backbone
from oddlens.preprocess import Preprocess
from oddlens.result import Result
from oddlens.sample import DEFAULT_ROWS, Sample
from oddlens.scores import Score, make_score
from oddlens.watcher import Watcher, peaks, stretch

Scores = str | Score | Sequence[str] | Mapping[str, str | Score]
_RANGE_ROWS = 10_000


class Monitor(Watcher):
    """Watches a torch segmenter, classifier or detector, on the model's own device, and leaves it unchanged.

    `score` is a name, a Score, or several (a list of names, or a dict); the first one decides, and all share one
    forward pass. `preprocess` defaults to what the model's makers published, else to ImageNet's normalisation.
    `head` names the layer that gives the logits, for a model in which it cannot be found.
    """

    def __init__(
        self,
        model: nn.Module,
        score: Scores = "default",
        *,
        preprocess: Preprocess | None = None,
        head: str | Sequence[str] | None = None,
        class_names: Sequence[str] = (),
        sample_size: int = DEFAULT_ROWS,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"The model is a {type(model).__name__}: give a torch.nn.Module.")
        self.model = model
        self.spec: str | None = None  # where the model can be fetched again, if anywhere
        self.half_precision = True  # on CUDA; scores stay in float32
        self.class_names = names_by_label(model, tuple(class_names)) or published_classes(model)
        self.sample_size = sample_size
        self.sample: Sample | None = None
        given = preprocess.model_dump(exclude_unset=True) if preprocess else {}
        self.preprocess = Preprocess(
            **(given if {"mean", "std"} <= given.keys() else published_settings(model) | given)
        )
        self._heads = [head] if isinstance(head, str) else list(head or ())
        self._adapter: Adapter | None = None
        self._requests = _named(score)
        self.scores = self._make_scores("pixels", has_logits=True)

    @property
    def adapter(self) -> Adapter:
        return self._adapter or self._discover(self.preprocess.size or (224, 224), 3)

    @property
    def task(self) -> Task:
        return self.adapter.wiring.task

    @property
    def device(self) -> torch.device:
        return placement(self.model)[0]

    def wire(self, wiring: Wiring) -> None:
        """Take the place of the model's evidence as known, so that no trial runs are needed."""
        self._adapter = make_adapter(self.model, wiring)
        self.preprocess = complete(self.preprocess, wiring)

    def allow_int8(self, allowed: bool) -> None:
        """For a frozen backbone, on CPUs where it is the fastest engine. `fit` and `calibrate` turn it off."""
        for part in self.model.modules():
            if isinstance(part, Backbone):
                part.allow_int8 = allowed

    def fit(self, normal: Any) -> Self:
        """One pass over a folder, a video, a Dataset or an iterable of batches. Labels are optional."""
        self.allow_int8(False)
        source = open_source(normal)
        sample = Sample(self.sample_size)
        names = source.class_names if isinstance(source, Split) else None
        with torch.no_grad():
            for batch in batches(source, batch_pixels(self.device), "Fitting"):
                inputs, output = self._run(batch.pictures)
                offer(sample, batch, inputs, output, names)
        # A process whose share was empty has not seen the model run.
        wirings = [wiring for wiring in distributed.gather(self._adapter and self._adapter.wiring) if wiring]
        sample.merge_processes()
        if not wirings:
            raise InputError("There are no images to fit on: give a folder, a Dataset or batches that hold some.")
        self.wire(wirings[0])
        if names and len(names) == sample.evidence.logits.shape[1] and source.task == self.task != "boxes":
            self.class_names = self.class_names or names
        return self.fit_sample(sample)

    def fit_sample(self, sample: Sample) -> Self:
        """Fit every score from rows that are already gathered. Any threshold is dropped, as it no longer holds."""
        self.decision = self.normal_range = None
        scores = self._make_scores(self.task, has_logits=sample.evidence.logits.shape[1] > 0)
        with torch.no_grad():
            for score in scores.values():
                score.cpu().fit(sample)
            normal = next(iter(scores.values())).normal_scores(sample, _RANGE_ROWS)
        median, high = normal.float().quantile(torch.tensor([0.5, 0.99])).tolist()
        self.scores, self.sample, self.normal_range = scores, sample, (median, high)
        return self

    def calibrate(self, normal: Any, false_alarms: float = 0.05, *, per: Unit = "frame") -> Self:
        """Set the threshold from normal frames that `fit` has not seen.

        `false_alarms` is the share of normal frames that may raise an alarm, or with `per="pixel"` of their pixels.
        """
        self.allow_int8(False)
        self.decision = find_decision(self, open_source(normal), false_alarms, per)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """One pickle-free file, written atomically. Open it with `oddlens.load`."""
        from oddlens.storage import save_monitor

        save_monitor(self, Path(path))

    def export(self, path: str | os.PathLike[str], *, int8: bool = False, normal: Any = None) -> None:
        """One ONNX file from uint8 frames to score and alarm. See `oddlens.deploy.export`."""
        from oddlens.deploy import export

        export(self, Path(path), int8=int8, normal=normal)

    def respond(self, pictures: Tensor) -> Result:
        if not all(score.fitted for score in self.scores.values()):
            raise NotFittedError("The monitor is not fitted: call fit with normal images first.")
        inputs, output = self._run(pictures)
        for score in self.scores.values():
            if placement(score)[0] != inputs.device:
                score.to(inputs.device)
        size = pictures.shape[1:3] if pictures.dtype == torch.uint8 else pictures.shape[2:]
        return self.read(inputs, output, (size[0], size[1]))

    def for_lane(self, threads: int) -> Watcher | None:
        if self.device.type != "cpu" or type(self) is not Monitor or torch.is_autocast_enabled("cpu"):
            return None
        wiring, modules = self.adapter.wiring, twins([self.model, *self.scores.values()])
        if modules is None:
            return None
        twin = copy.copy(self)
        twin.model, twin.scores = modules[0], dict(zip(self.scores, modules[1:], strict=True))
        twin.wire(wiring)
        return twin

    def read(self, inputs: Tensor, output: Output, size: tuple[int, int]) -> Result:
        """Everything after the model's forward pass, for pictures of `size`."""
        evidence, task = output.evidence, self.task
        grids = {name: score(evidence).float() for name, score in self.scores.items()}
        first = next(iter(self.scores))
        # Any NaN or infinity on the way reaches the peak, where one check finds it.
        fault = sum(0 * values.sum(dtype=torch.float32) for values in (inputs, output.logits, *grids.values()))
        scene = torch.zeros_like(inputs[:, 0, 0, 0], dtype=torch.float32)
        scores: dict[str, Any] = dict(grids)
        prediction: Any
        if output.boxes is not None:
            factors = torch.stack([torch.scalar_tensor(size[axis] / inputs.shape[2 + axis]) for axis in (1, 0, 1, 0)])
            prediction = [found | {"boxes": found["boxes"] * factors.to(inputs.device)} for found in output.boxes]
            counts = [found["labels"].shape[0] for found in prediction]
            scores = {name: list(grid.split(counts)) if len(counts) > 1 else [grid] for name, grid in grids.items()}
        elif task == "pixels":
            evidence = evidence.map(Tensor.float)
            scene = self.scores[first].scene(grids[first], evidence)
            refining = any(type(score).refine is not Score.refine for score in self.scores.values())
            image = self.preprocess.colours(inputs) if refining else inputs
            refined = {name: self.scores[name].refine(grid, evidence, image) for name, grid in grids.items()}
            scores = {name: _resized(grid[:, None], size)[:, 0] for name, grid in refined.items()}
            prediction = _classes(_resized(output.logits, inputs.shape[2:])) if output.logits.shape[1] else None
            prediction = None if prediction is None else stretch(prediction, size)
        else:
            prediction = _classes(output.logits) if output.logits.shape[1] else None
        watched = self.within_region(scores[first], prediction, size)
        signs = Signs(peaks(watched) + fault, scene, detail(inputs))
        return Result(scores, prediction, None, None, signs, watched, evidence, output.logits)

    def _run(self, pictures: Tensor) -> tuple[Tensor, Output]:
        raw = pictures.dtype == torch.uint8
        if self._adapter is None:
            size = self.preprocess.input_size(*pictures.shape[1:3]) if raw else pictures.shape[2:]
            self._discover((size[0], size[1]), 3 if raw else pictures.shape[1])
        pictures = pictures.to(self.device, non_blocking=self.device.type == "cuda")
        inputs = self.preprocess(pictures) if raw else self._acceptable(pictures)
        try:
            with (
                torch.autocast("cuda", torch.float16, enabled=self.half_precision) if inputs.is_cuda else nullcontext()
            ):
                return inputs, self.adapter(inputs)
        except OddlensError:
            raise
        except (RuntimeError, ValueError, AssertionError) as error:
            raise ModelError(
                f"The model fails on an input of shape {tuple(inputs.shape)} ({first_line(error)}): "
                "give it a size that it takes, with Preprocess(size=...) or --size."
            ) from error

    def _acceptable(self, inputs: Tensor) -> Tensor:
        """`inputs` as they are, unless the model would refuse their size."""
        multiple = self.adapter.wiring.multiple
        return _resized(inputs, [-(-side // multiple) * multiple for side in inputs.shape[2:]])

    def _discover(self, size: tuple[int, int], channels: int) -> Adapter:
        parts = [part for score in self.scores.values() for part in score.modules()]
        layers = any(getattr(part, "uses_layers", False) for part in parts)
        self.wire(discover(self.model, size, channels, self._heads, layers).wiring)
        return self.adapter

    def _make_scores(self, task: str, has_logits: bool) -> dict[str, Score]:
        return {
            name: make_score(request, task, has_logits) if isinstance(request, str) else request
            for name, request in self._requests.items()
        }


def _named(score: Scores) -> dict[str, str | Score]:
    if isinstance(score, Mapping):
        named = dict(score)
    else:
        several = [score] if isinstance(score, str | Score) else score
        named = {each if isinstance(each, str) else type(each).__name__.lower(): each for each in several}
    if not named or not all(isinstance(each, str | Score) for each in named.values()):
        raise InputError("A monitor needs a score: give a name such as 'hybrid', a Score, or a list or dict of them.")
    return named


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    if not torch.compiler.is_exporting() and list(maps.shape[2:]) == list(size):
        return maps
    return F.interpolate(maps, size, mode="bilinear")


def _classes(logits: Tensor) -> Tensor:
    # `max` is several times faster than `argmax` along a middle axis; in an export it would add a second pass.
    return logits.argmax(1).int() if torch.compiler.is_exporting() else logits.max(1).indices
