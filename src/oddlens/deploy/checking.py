"""Comparing an export with the library, on frames that were not traced."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oddlens.data.synthetic import street_scene
from oddlens.errors import ModelError
from oddlens.monitor import Monitor
from oddlens.result import Result
from oddlens.runtime import ExportedMonitor

# A difference counts if it is above this share of the scores' range.
FLOAT_TOLERANCE, INT8_TOLERANCE = 0.005, 0.25
# Near-ties, as in an argmax, may fall either way at a few places.
_STRAYS = 0.01
_BORDERS = {"top": (1, 0), "bottom": (1, -1), "left": (2, 0), "right": (2, -1)}


def drawn_frames(seeds: Sequence[int], size: tuple[int, int]) -> Tensor:
    return torch.stack([torch.from_numpy(street_scene(seed, size, unknown=True)[0]) for seed in seeds])


def trial_frames(monitor: Monitor) -> list[Tensor]:
    """A wide frame that is shrunk, with stripes that show any difference in resizing, and small upright ones."""
    span = min(sum(monitor.preprocess.size or [monitor.preprocess.span]), 1200)
    striped = drawn_frames([2], (span * 5 // 9, span + 1))
    striped[:, :, ::3] = 255
    return [striped, drawn_frames([3, 4], (131, 97))]


def check(monitor: Monitor, exported: ExportedMonitor, trials: Sequence[Tensor], tolerance: float) -> int:
    """Raises if the two disagree. Returns how many scores were compared: a detector may have found nothing."""
    compared = 0
    median, rare = monitor.normal_range or (0, 1)
    for frames in trials:
        ours, theirs = monitor(frames), exported(frames)
        for what, expected, found in _pairs(monitor, ours, theirs):
            if expected.shape != found.shape:
                raise _disagreement(f"{what} has shape {tuple(found.shape)} for {tuple(expected.shape)}")
            if not expected.numel():
                continue
            compared += expected.numel() * what.startswith("score")
            allowed = tolerance * max(float(expected.max() - expected.min()), rare - median, 1e-2 * abs(median))
            wrong = ~((expected - found).abs() <= (allowed if expected.is_floating_point() else 0))
            parts = {what: wrong}
            if wrong.ndim == 3:
                parts |= {f"{what} at the {side} border": wrong.select(*index) for side, index in _BORDERS.items()}
            for where, part in parts.items():
                if (share := float(part.float().mean())) > max(_STRAYS, tolerance):
                    raise _disagreement(f"{where} differs in {share:.0%} of its values")
        _check_verdicts(exported, frames[:1])
    return compared


def _pairs(monitor: Monitor, ours: Result, theirs: Result) -> Iterator[tuple[str, Tensor, Tensor]]:
    if monitor.task != "boxes":
        yield from ((f"score {name!r}", score, theirs.scores[name]) for name, score in ours.scores.items())
        yield from [] if ours.prediction is None else [("the prediction", ours.prediction, theirs.prediction)]
        yield "the scene's level", ours.signs.scene, theirs.signs.scene
        return
    for image, (expected, found) in enumerate(zip(ours.prediction, theirs.prediction, strict=True)):
        # Rounding can reorder boxes and tip a few over NMS, so they are compared in matching pairs.
        apart = (expected["boxes"][:, None] - found["boxes"]).abs().amax(2)
        rows, columns = ((apart < 1) & (expected["labels"][:, None] == found["labels"])).nonzero().T
        closest = (expected["scores"][rows] - found["scores"][columns]).abs() < 1e-4
        rows, columns = rows[closest], columns[closest]
        if len(rows) + 1 < 0.8 * max(apart.shape):
            raise _disagreement(f"only {len(rows)} of {max(apart.shape)} boxes match")
        for name, scores in ours.scores.items():
            yield f"score {name!r}", scores[image][rows], theirs.scores[name][image][columns]


def _check_verdicts(exported: ExportedMonitor, frame: Tensor) -> None:
    if exported.decision is not None:
        outputs, result = exported.outputs(frame), exported(frame)
        mask = result.watched[0] > exported.decision.threshold
        if not (bool(outputs["alarm"]) == bool(result.alarm) and outputs["mask"].reshape(mask.shape).equal(mask)):
            raise _disagreement("its mask or alarm does not follow its scores")


def _disagreement(how: str) -> ModelError:
    return ModelError(
        f"The export disagrees with the library ({how}), so nothing was written: "
        "leave out --int8, or fit the monitor with a fixed --size."
    )
