"""From a score map to objects that people can act on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddlens.decisions import Decision
from oddlens.errors import InputError
from oddlens.result import Result

# "Touching" the road allows for a gap of this share of the frame's height, since a map's edges are soft.
_ROAD_GAP = 0.03


@dataclass(frozen=True)
class Finding:
    """In the picture's own pixels. `box` is left, top, right, bottom, the last two exclusive. `mask` covers the box."""

    box: tuple[int, int, int, int]
    area: int
    peak: float
    mistaken_for: str | None
    mask: NDArray[np.bool_] | None = field(default=None, repr=False, compare=False)

    def record(self) -> dict[str, Any]:
        return {"box": list(self.box), "area": self.area, "peak": self.peak, "mistaken_for": self.mistaken_for}


def road_classes(class_names: Sequence[str]) -> list[int]:
    classes = [label for label, name in enumerate(class_names) if name.lower().split(",")[0] in ("road", "street")]
    if not classes:
        raise InputError("This monitor has no class named 'road': give the region as a mask image instead.")
    return classes


def find_objects(
    result: Result, decision: Decision, class_names: Sequence[str], on_road: bool = False
) -> list[list[Finding]]:
    """For each image, highest peak first: the connected areas above `outline` that reach above `threshold`."""
    road = road_classes(class_names) if on_road else None
    found = []
    for image, peak in enumerate(result.signs.peak.tolist()):
        findings: list[Finding] = []
        if peak > decision.threshold and (score := result.watched[image].cpu().numpy()).ndim:
            prediction = None if result.prediction is None else result.prediction[image]
            if isinstance(prediction, dict):
                findings = _odd_boxes(score, prediction, decision, class_names)
            else:
                classes = None if prediction is None else prediction.cpu().numpy()
                findings = _odd_areas(score, classes, decision, class_names, road)
        found.append(sorted(findings, key=lambda finding: -finding.peak))
    return found


def class_name(label: int, class_names: Sequence[str]) -> str:
    return class_names[label] if label < len(class_names) else str(label)


def _odd_boxes(
    scores: np.ndarray, detections: dict[str, Any], decision: Decision, class_names: Sequence[str]
) -> list[Finding]:
    boxes, labels = detections["boxes"].round().long().tolist(), detections["labels"].tolist()
    return [
        Finding(
            (left, top, right, bottom), (right - left) * (bottom - top), float(score), class_name(label, class_names)
        )
        for (left, top, right, bottom), label, score in zip(boxes, labels, scores, strict=True)
        if score > decision.threshold
    ]


def _odd_areas(
    score: np.ndarray, classes: np.ndarray | None, decision: Decision, names: Sequence[str], road: list[int] | None
) -> list[Finding]:
    from scipy import ndimage

    raised = score > decision.outline
    # Labelling is the slow step, so it sees only the part of the frame that holds anything.
    top, bottom = np.flatnonzero(raised.any(1))[[0, -1]].tolist()
    left, right = np.flatnonzero(raised.any(0))[[0, -1]].tolist()
    window = np.s_[top : bottom + 1, left : right + 1]
    areas, _ = ndimage.label(raised[window], np.ones((3, 3)))
    extents = ndimage.find_objects(areas)
    on_road = None if road is None or classes is None else np.isin(classes, road)
    findings = []
    for area in np.flatnonzero(np.bincount(areas[score[window] > decision.threshold])):
        rows, columns = extents[area - 1]
        mask = areas[rows, columns] == area
        box = (left + columns.start, top + rows.start, left + columns.stop, top + rows.stop)
        inside = np.s_[box[1] : box[3], box[0] : box[2]]
        if on_road is None or _touches(on_road, box, mask):
            name = None if classes is None else class_name(int(np.bincount(classes[inside][mask]).argmax()), names)
            findings.append(Finding(box, int(mask.sum()), float(score[inside][mask].max()), name, mask))
    return findings


def _touches(road: NDArray[np.bool_], box: tuple[int, int, int, int], mask: NDArray[np.bool_]) -> bool:
    from scipy import ndimage

    left, top, right, bottom = box
    gap = max(1, round(_ROAD_GAP * len(road)))
    # What hides all of the road, or reaches down to the vehicle, may well be standing on it.
    if bottom + gap >= len(road) or not road.any():
        return True
    up, back = min(gap, top), min(gap, left)
    near = ndimage.maximum_filter(road[top - up : bottom + gap, left - back : right + gap], 2 * gap + 1)
    return bool(near[up : up + len(mask), back : back + mask.shape[1]][mask].any())
