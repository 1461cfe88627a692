"""What a monitor returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oddlens.decisions import Signs
from oddlens.evidence import Evidence


@dataclass(frozen=True)
class Result:
    """One forward pass over B images.

    `scores` holds each score by name, in float32, larger for more unusual input: `[B,H,W]` at the input's size,
    `[B]`, or for a detector one tensor per image, in the order of its boxes. `prediction` is the model's own answer:
    classes `[B,H,W]` or `[B]`, or a dict of `boxes`, `labels` and `scores` per image. Pictures of mixed sizes give
    lists of maps, and no `evidence` or `logits`. `alarm` and `unfamiliar` are None until the monitor is calibrated.
    """

    scores: dict[str, Any]
    prediction: Any
    alarm: Tensor | None
    unfamiliar: Tensor | None
    signs: Signs
    watched: Any  # `score`, at the lowest float32 outside the monitor's region
    evidence: Evidence | None = None
    logits: Tensor | None = None

    @property
    def score(self) -> Any:
        """The first of `scores`: the one that decides."""
        return next(iter(self.scores.values()))

    def __len__(self) -> int:
        return len(self.signs.peak)

    @classmethod
    def join(cls, results: Sequence["Result"]) -> "Result":
        if len(results) == 1:
            return results[0]
        scores = {name: _joined([result.scores[name] for result in results]) for name in results[0].scores}
        signs = Signs(*map(torch.cat, zip(*(result.signs for result in results), strict=True)))
        prediction, alarm, unfamiliar, watched = (
            _joined([getattr(result, name) for result in results])
            for name in ("prediction", "alarm", "unfamiliar", "watched")
        )
        return cls(scores, prediction, alarm, unfamiliar, signs, watched)


def _joined(parts: list[Any]) -> Any:
    if parts[0] is None:
        return None
    if all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat(parts)
    return [item for part in parts for item in part]
