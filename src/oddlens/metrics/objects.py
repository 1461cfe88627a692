"""SegmentMeIfYouCan's object metrics (Chan, Lis et al., 2021): sIoU, PPV and mean F1."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN, VOID

# The least area in pixels of a predicted and of a true object.
TRACKS = {"anomaly": (500, 100), "obstacle": (50, 10)}
_LEVELS = np.arange(5, 16) / 20


@dataclass(frozen=True)
class ObjectMatches:
    """One sIoU for each true object, and one PPV for each predicted one. Frames add up."""

    siou: tuple[float, ...] = ()
    ppv: tuple[float, ...] = ()

    def __add__(self, other: "ObjectMatches") -> "ObjectMatches":
        return ObjectMatches(self.siou + other.siou, self.ppv + other.ppv)

    def summary(self) -> dict[str, float]:
        if not self.siou:
            raise InputError("No true object is large enough for the track's object metrics: try the obstacle track.")
        found = (np.array(self.siou)[:, None] >= _LEVELS).sum(0)
        false = (np.array(self.ppv)[:, None] < _LEVELS).sum(0)
        return {
            "siou": float(np.mean(self.siou)),
            "ppv": float(np.mean(self.ppv or 0)),
            "mean_f1": float(np.mean(2 * found / (found + len(self.siou) + false))),
        }


def _components(mask: np.ndarray, least_area: int) -> np.ndarray:
    """8-connected components numbered from 1, with 0 for the background and for small ones."""
    numbers, _ = ndimage.label(mask, np.ones((3, 3)))
    large = np.bincount(numbers.ravel()) >= least_area
    large[0] = False
    return (large.cumsum() * large).take(numbers)


def match_objects(flagged: np.ndarray, labels: np.ndarray, track: str) -> ObjectMatches:
    """Compares one frame's boolean `[H,W]` prediction with its labels."""
    least_predicted, least_true = TRACKS[track]
    true = _components(labels == UNKNOWN, least_true)
    predicted = _components(flagged & (labels != VOID), least_predicted)
    # True objects that are too small count as void.
    counted = (labels >= 0) | (true > 0)
    shape = (true.max() + 1, predicted.max() + 1)
    cells = np.ravel_multi_index((true[counted], predicted[counted]), shape)
    overlap = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    on_objects, on_normal = overlap[1:, 1:], overlap[0, 1:]
    siou = on_objects.sum(1) / (overlap[1:].sum(1) + (on_objects > 0) @ on_normal)
    areas = overlap[:, 1:].sum(0)
    return ObjectMatches(tuple(siou.tolist()), tuple((on_objects.sum(0)[areas > 0] / areas[areas > 0]).tolist()))
