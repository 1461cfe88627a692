"""Practice scenes, made of normal photos alone: random solids, skinned with warped scraps of those photos.

They show a decoder how something unknown looks to the scores, and exactly where it ends, with no outlier image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from oddlens.errors import import_extra
from oddlens.evidence import UNKNOWN
from oddlens.preprocess import Preprocess

cv2 = import_extra("cv2", "road")
_CANVAS = 256


@dataclass(frozen=True)
class Photo:
    """A normal photo. `labels [H,W]` are negative where void, and a solid may stand where `ground` is set."""

    image: np.ndarray
    labels: np.ndarray
    ground: np.ndarray


def practice_scene(photo: Photo, skins: Sequence[np.ndarray], stride: int, rng: Generator) -> Photo:
    """A view of `photo` whose sides `stride` divides, with solids labelled UNKNOWN in most cases."""
    view = _view(photo, stride, rng)
    image, labels = view.image.astype(np.float32) / 255, view.labels
    rows, columns = np.nonzero(view.ground)
    height = len(image)
    for spot in rng.integers(len(rows), size=rng.integers(0, 4)) if len(rows) else ():
        _mark(image, view.ground, (int(rows[spot]), int(columns[spot])), stride * _log_uniform(rng, 1.5, 7), rng)
    sizes = [_log_uniform(rng, 0.6, 3.5) * stride for _ in range(rng.integers(0, 5))]
    sizes += [_log_uniform(rng, 0.15, 1.0) * height for _ in range(rng.choice(3, p=(0.4, 0.45, 0.15)))]
    # Small things are mostly far away, where the ground has few pixels.
    spots = [int(rng.random() ** (2.5 if size < 2 * stride else 1) * len(rows)) for size in sizes]
    for spot, size in sorted(zip(spots, sizes, strict=True)) if len(rows) else ():
        shape = _resized(_silhouette(rng, thin=size > 2 * stride), size)
        foot = max(int(rows[spot]), int(0.85 * len(shape))), int(columns[spot])
        if size > 0.4 * height:
            foot = foot[0], int(image.shape[1] * rng.uniform(0.2, 0.8))
        _stand(image, labels, shape, _skin(shape, skins[int(rng.integers(len(skins)))], rng), foot, rng)
    return Photo(_camera(image, rng), labels, view.ground)


def _log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _view(photo: Photo, stride: int, rng: Generator) -> Photo:
    full_height, full_width = photo.labels.shape
    width = int(full_width * min(1, rng.uniform(0.55, 1.3)))
    height = min(full_height, int(width * rng.uniform(0.5, 0.8)))
    top, left = int((full_height - height) * rng.uniform(0.3, 1)), rng.integers(full_width - width + 1)
    span = int((height + width) * _log_uniform(rng, 0.85, 1.6))
    size = Preprocess(span=max(span, 40 * stride), enlarge=True, multiple=stride).input_size(height, width)
    direction = rng.choice([-1, 1])

    def cut(plane: np.ndarray, interpolation: int) -> np.ndarray:
        window = plane[top : top + height, left : left + width][:, ::direction]
        return cv2.resize(window, size[::-1], interpolation=interpolation)

    labels, ground = (cut(plane.astype(np.int16), cv2.INTER_NEAREST_EXACT) for plane in (photo.labels, photo.ground))
    return Photo(cut(photo.image, cv2.INTER_CUBIC), labels, ground > 0)


def _silhouette(rng: Generator, thin: bool) -> np.ndarray:
    """A lump, a polygon, or if `thin` parts would show, often a body with limbs. 255 inside, cut to its box."""
    canvas = np.zeros((_CANVAS, _CANVAS), np.uint8)
    limbs = rng.integers(2, 8) if thin and rng.random() < 0.6 else 0
    radii = _CANVAS * np.array([1, _log_uniform(rng, 0.45, 1.4)]) * (rng.uniform(0.1, 0.24) if limbs else 0.25)
    corners = 64 if rng.random() < 0.55 else rng.integers(3, 8)
    angles = 2 * np.pi * ((np.arange(corners) + rng.uniform(-0.2, 0.2, corners)) / corners + rng.random())
    waves = sum(rng.normal(0, 0.22 / order) * np.sin(order * angles + rng.uniform(0, 7)) for order in range(2, 9))
    outline = _CANVAS / 2 + radii * (np.c_[np.cos(angles), np.sin(angles)].T * (1 + waves * (corners == 64))).T
    cv2.fillPoly(canvas, [outline.astype(np.int32)], (255,))
    for _ in range(limbs):
        joint = _CANVAS / 2 + radii * rng.uniform(-0.75, 0.75, 2) * (1, 0.5)
        heading = rng.normal(np.pi / 2, 0.25) if rng.random() < 0.6 else rng.uniform(0, 2 * np.pi)
        girth = _CANVAS * _log_uniform(rng, 0.02, 0.11)
        for _ in range(3):
            end = joint + _CANVAS * rng.uniform(0.06, 0.14) * np.array([np.cos(heading), np.sin(heading)])
            cv2.line(canvas, joint.astype(int).tolist(), end.astype(int).tolist(), (255,), max(2, int(girth)))
            joint, heading, girth = end, heading + rng.normal(0, 0.3), girth * rng.uniform(0.6, 1.05)
    left, top, width, height = cv2.boundingRect(canvas)
    return canvas[top : top + height, left : left + width]


def _resized(silhouette: np.ndarray, size: float) -> np.ndarray:
    """Opacity in 0..1, in a box of about `size` squared pixels."""
    scale = size / np.sqrt(silhouette.size)
    sides = [max(3, round(side * scale)) for side in silhouette.shape[::-1]]
    shape = cv2.resize(silhouette.astype(np.float32) / 255, sides, interpolation=cv2.INTER_AREA)
    return cv2.GaussianBlur(np.pad(shape, 2), (0, 0), max(0.5, 0.5 * scale))


def _noise(rng: Generator, cells: int, like: np.ndarray) -> np.ndarray:
    coarse = rng.normal(size=(cells, cells)).astype(np.float32)
    return cv2.resize(coarse, like.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _skin(shape: np.ndarray, source: np.ndarray, rng: Generator) -> np.ndarray:
    """A scrap of `source`, turned, warped and recoloured until it is nothing known, and lit as if it bulged."""
    y, x = np.indices(shape.shape, np.float32)
    side = max(shape.shape)
    y, x = (axis - axis.mean() + side * rng.uniform(0.02, 0.1) * _noise(rng, 4, shape) for axis in (y, x))
    turn = rng.uniform(0, 2 * np.pi)
    zoom = max(0.25, min(1.5, min(source.shape[:2]) * _log_uniform(rng, 0.08, 0.7) / side))
    centre = rng.uniform(0.25, 0.75, 2) * source.shape[:2]
    across = centre[1] + zoom * (x * np.cos(turn) - y * np.sin(turn))
    down = centre[0] + zoom * (x * np.sin(turn) + y * np.cos(turn))
    skin = (
        cv2.remap(source, np.float32(across), np.float32(down), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT) / 255
    )
    vivid = rng.choice([0.1, 0.35, 1.0])
    tint = np.clip(_log_uniform(rng, 0.1, 0.85) * np.exp(rng.normal(0, 0.5 * vivid, 3)), 0, 1)
    skin = (skin - skin.mean((0, 1)))[..., rng.permutation(3)] * rng.uniform(0.4, 1.3)
    skin = vivid * skin + (1 - vivid) * skin.mean(2, keepdims=True) + tint
    grain = _noise(rng, max(2, int(side / _log_uniform(rng, 1.5, 10))), shape) * rng.uniform(0, 0.15)
    depth = cv2.distanceTransform((shape > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
    bulge = cv2.GaussianBlur(np.sqrt(depth * (2 * depth.max() - depth)), (0, 0), 1 + side / 80)
    slope_down, slope_across = np.gradient(bulge)
    light = np.tanh(slope_down + rng.uniform(-1, 1) * slope_across) * rng.uniform(0.15, 0.7)
    return np.clip(skin * (1 + light + grain)[..., None], 0, 1)


def _placed(
    plane: np.ndarray, image: np.ndarray, foot: tuple[int, int], squash: float = 1, lean: float = 0
) -> np.ndarray:
    """`plane` on a blank of the size of `image`, with the middle of its base at `foot`."""
    base, left = len(plane) - 2, foot[1] - plane.shape[1] // 2
    matrix = np.array([[1, -lean, left + lean * base], [0, squash, foot[0] - squash * base]], np.float32)
    return cv2.warpAffine(plane.astype(np.float32), matrix, image.shape[1::-1])


def _mark(image: np.ndarray, ground: np.ndarray, foot: tuple[int, int], size: float, rng: Generator) -> None:
    """Draw something flat, and so normal: a stain, a patch, a drain cover or worn paint."""
    shape = _resized(_silhouette(rng, thin=True), size)
    tone = rng.uniform(-0.45, 0.7) + rng.uniform(0, 0.25) * _noise(rng, max(2, int(size / 3)), shape)
    image *= 1 + (ground * _placed(shape * tone, image, foot, rng.uniform(0.12, 0.3), rng.normal(0, 0.3)))[..., None]


def _stand(
    image: np.ndarray, labels: np.ndarray, shape: np.ndarray, skin: np.ndarray, foot: tuple[int, int], rng: Generator
) -> None:
    """Draw a solid and its shadow, which is normal."""
    exposure = min(1.0, 0.2 + 2.2 * float(image.mean()))
    shadow = _placed(shape, image, foot, rng.choice([-1, 1]) * rng.uniform(0.08, 0.35), rng.normal(0, 0.35))
    image *= (
        1
        - rng.uniform(0, 0.75)
        * cv2.GaussianBlur(shadow, (0, 0), _log_uniform(rng, 0.7, 1 + len(shape) / 25))[..., None]
    )
    opacity = _placed(shape, image, foot)
    image += opacity[..., None] * (exposure * _placed(skin, image, foot) - image)
    labels[opacity > 0.5] = UNKNOWN


def _camera(image: np.ndarray, rng: Generator) -> np.ndarray:
    """One exposure, colour cast and compression over the whole scene, so that no seam gives a solid away."""
    grey = image.mean(2, keepdims=True)
    image = np.clip((grey + (image - grey) * rng.uniform(0.8, 1.6)) * rng.normal(1, 0.04, 3), 0, 1)
    pixels = (255 * image ** _log_uniform(rng, 0.6, 1.2)).astype(np.uint8)
    _, compressed = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 98))])
    return np.asarray(cv2.imdecode(compressed, cv2.IMREAD_COLOR))
