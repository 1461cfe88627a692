"""How well the model does its own task, and whether it is as right as it is confident."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import OddlensError
from oddlens.evaluation.baselines import Answer
from oddlens.evaluation.protocol import Frames, Protocol
from oddlens.evaluation.temperature import colours_on
from oddlens.metrics.calibration import Reliability
from oddlens.metrics.confusion import accuracy, class_iou, confusion_matrix, mean_iou
from oddlens.metrics.detection import mean_average_precision
from oddlens.result import Result
from oddlens.watcher import stretch

MODEL = "model"


class Quality:
    """Sums by predictor: the model itself, its temperatures, and the baselines that predict."""

    def __init__(self) -> None:
        self.confusions: dict[str, Tensor] = {}
        self.reliability: dict[str, Reliability] = {}
        self._detections: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def add(
        self,
        protocol: Protocol,
        frames: Frames,
        result: Result,
        answers: Mapping[str, Answer],
        temperatures: Mapping[str, nn.Module],
    ) -> None:
        if protocol.task == "boxes":
            for number, example, found in zip(frames.numbers, frames.examples, result.prediction, strict=True):
                boxes = {key: found[key].cpu().numpy() for key in ("boxes", "labels", "scores")}
                boxes["labels"] = boxes["labels"] - protocol.first_label
                self._detections[number] = boxes, vars(example.labels)
            return
        labels = torch.from_numpy(np.stack([np.asarray(example.labels) for example in frames.examples]))
        labels, classes = labels.to(result.prediction.device), len(protocol.sets[0].class_names)
        _add(self.confusions, MODEL, confusion_matrix(result.prediction, labels, classes))
        outputs = {}
        if result.logits is not None:
            logits = outputs[MODEL] = result.logits.float()
            colours = colours_on(logits, frames.pictures) if temperatures else None
            outputs |= {name: scaler(logits, colours) for name, scaler in temperatures.items()}
        for name, answer in answers.items():
            if answer.log_probabilities is not None:
                logits = outputs[name] = answer.log_probabilities
                full = F.interpolate(logits, labels.shape[1:], mode="bilinear") if labels.ndim == 3 else logits
                _add(self.confusions, name, confusion_matrix(full.max(1).indices, labels, classes))
        for name, logits in outputs.items():
            own = stretch(labels, (logits.shape[2], logits.shape[3])) if labels.ndim == 3 else labels
            _add(self.reliability, name, Reliability.of(logits.softmax(1), own))

    def finish(self) -> None:
        self.confusions = {name: matrix.cpu() for name, matrix in self.confusions.items()}
        self.reliability = {
            name: Reliability(each.sums.cpu()) for name, each in self.reliability.items() if each.sums.any()
        }

    def merge(self, other: "Quality") -> Self:
        for name, matrix in other.confusions.items():
            _add(self.confusions, name, matrix)
        for name, reliability in other.reliability.items():
            _add(self.reliability, name, reliability)
        self._detections |= other._detections
        return self

    def summary(self, protocol: Protocol, notes: list[str]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        if self._detections:
            predictions, truths = zip(*(pair for _, pair in sorted(self._detections.items())), strict=True)
            try:
                found[MODEL] = mean_average_precision(predictions, truths)
            except OddlensError as error:
                notes.append(f"mAP is not measured. {error}")
        for name, matrix in self.confusions.items():
            if matrix.any():
                found[name] = {"accuracy": accuracy(matrix)}
                if protocol.task == "pixels":
                    by_class = dict(zip(protocol.sets[0].class_names, class_iou(matrix).tolist(), strict=True))
                    found[name] |= {"miou": mean_iou(matrix), "class_iou": by_class}
        for name, reliability in self.reliability.items():
            # A temperature changes no prediction.
            found[name] = found.get(name, found[MODEL]) | {"ece": reliability.ece}
        return {name: found[name] for name in (self.reliability or found)}


def _add(sums: dict[str, Any], name: str, more: Any) -> None:
    sums[name] = sums[name] + more if name in sums else more
