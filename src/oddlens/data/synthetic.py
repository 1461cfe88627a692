"""Drawn street scenes with exact masks, for the demo and for checks that must need no download."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

CLASSES = ("sky", "building", "tree", "grass", "road", "car")
SKY, BUILDING, TREE, GRASS, ROAD, CAR, STRANGER = range(7)
ENCODING = " ".join(f"{name}={value}" for value, name in enumerate(CLASSES)) + f" unknown={STRANGER}"
_CAR_COLOURS = ((190, 35, 40), (35, 70, 170), (220, 220, 225), (35, 35, 42))
_WALL_COLOURS = ((175, 160, 140), (150, 110, 95), (185, 180, 175))
_STRANGE_COLOURS = ((245, 140, 20), (235, 205, 40), (225, 120, 180), (205, 130, 50))


class _Canvas:
    """Draws each shape into the picture and its class into the mask. Places are shares of the width and height."""

    def __init__(self, size: tuple[int, int], random: np.random.Generator) -> None:
        self.picture, self.mask = Image.new("RGB", size[::-1]), Image.new("L", size[::-1])
        self.random = random

    def shade(self, colour: tuple[int, ...]) -> tuple[int, ...]:
        varied = np.array(colour) * self.random.uniform(0.88, 1.08) + self.random.normal(0, 4, 3)
        return tuple(varied.clip(0, 255).astype(int).tolist())

    def draw(self, shape: str, label: int, colour: tuple[int, ...], *places: float) -> None:
        points = (np.reshape(places, (-1, 2)) * self.picture.size).ravel().tolist()
        getattr(ImageDraw.Draw(self.picture), shape)(points, fill=colour)
        getattr(ImageDraw.Draw(self.mask), shape)(points, fill=label)


def street_scene(
    seed: int, size: tuple[int, int] = (256, 512), unknown: bool = False
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A picture `[H,W,3]` and its mask. With `unknown`, an animal or a cone stands on the road."""
    random = np.random.default_rng(seed)
    canvas, between = _Canvas(size, random), random.uniform
    horizon, middle = between(0.42, 0.52), between(0.42, 0.58)
    canvas.draw("rectangle", SKY, canvas.shade((150, 195, 240)), 0, 0, 1, horizon)
    canvas.draw("rectangle", GRASS, canvas.shade((110, 155, 75)), 0, horizon, 1, 1)
    for left in between(-0.05, 0.95, 7):
        _building(canvas, left, horizon)
    canvas.draw(
        "polygon", ROAD, canvas.shade((100, 100, 106)), middle - 0.04, horizon, middle + 0.04, horizon, 1.1, 1, -0.1, 1
    )

    def on_road(depth: float, across: float) -> tuple[float, float]:
        return middle + (0.5 - middle) * depth + across * (0.04 + 0.56 * depth), horizon + depth * (1 - horizon)

    for near in (0.1, 0.28, 0.55, 0.9):
        corners = [(near * 0.75, -0.012), (near * 0.75, 0.012), (near, 0.012), (near, -0.012)]
        canvas.draw("polygon", ROAD, (200, 200, 195), *(part for corner in corners for part in on_road(*corner)))
    for depth in np.sort(between(0.03, 0.3, 5)):
        x, y = on_road(depth, random.choice([-1, 1]) * between(1.6, 3))
        crown = 0.02 + 0.1 * depth
        canvas.draw("rectangle", TREE, (70, 60, 40), x - crown / 7, y - 3 * crown, x + crown / 7, y)
        canvas.draw("ellipse", TREE, canvas.shade((45, 105, 50)), x - crown, y - 6 * crown, x + crown, y - 1.8 * crown)
    for depth in np.sort(between(0.12, 0.7, random.integers(1, 4))):
        _car(canvas, *on_road(depth, random.choice([-0.5, 0.5])), 0.015 + 0.1 * depth)
    if unknown:
        depth = between(0.55, 0.9)
        (_animal if seed % 3 else _cone)(canvas, *on_road(depth, between(-0.5, 0.5)), 0.02 + 0.05 * depth)
    grain = 5 * random.standard_normal((*size, 1), np.float32)
    return (np.asarray(canvas.picture) + grain).clip(0, 255).astype(np.uint8), np.array(canvas.mask)


def _building(canvas: _Canvas, left: float, ground: float) -> None:
    width, top = canvas.random.uniform(0.07, 0.15), ground - canvas.random.uniform(0.12, 0.36)
    wall = canvas.shade(_WALL_COLOURS[canvas.random.integers(len(_WALL_COLOURS))])
    canvas.draw("rectangle", BUILDING, wall, left, top, left + width, ground)
    for x in np.arange(left + 0.012, left + width - 0.018, 0.026):
        for y in np.arange(top + 0.03, ground - 0.05, 0.065):
            canvas.draw("rectangle", BUILDING, tuple(part * 3 // 4 for part in wall), x, y, x + 0.012, y + 0.03)


def _shapes(canvas: _Canvas, label: int, x: float, y: float, scale: float, shapes: list[tuple[Any, ...]]) -> None:
    """Each shape's places count right and down from the object's foot, in units of `scale`."""
    for shape, colour, *places in shapes:
        canvas.draw(shape, label, colour, *(np.reshape(places, (-1, 2)) * (scale, 2 * scale) + (x, y)).ravel())


def _car(canvas: _Canvas, x: float, y: float, scale: float) -> None:
    paint = canvas.shade(_CAR_COLOURS[canvas.random.integers(len(_CAR_COLOURS))])
    shapes: list[tuple[Any, ...]] = [("rectangle", (20, 20, 20), left, -0.3, left + 0.4, 0) for left in (-0.9, 0.5)]
    shapes += [
        ("rectangle", paint, -1, -0.85, 1, -0.2),
        ("polygon", paint, -0.9, -0.85, -0.65, -1.4, 0.65, -1.4, 0.9, -0.85),
    ]
    shapes += [("polygon", (55, 70, 85), -0.72, -0.9, -0.55, -1.28, 0.55, -1.28, 0.72, -0.9)]
    _shapes(canvas, CAR, x, y, scale, shapes)


def _animal(canvas: _Canvas, x: float, y: float, scale: float) -> None:
    coat = canvas.shade(_STRANGE_COLOURS[canvas.random.integers(len(_STRANGE_COLOURS))])
    shapes: list[tuple[Any, ...]] = [
        ("rectangle", coat, left, -0.9, left + 0.26, 0) for left in (-0.85, -0.45, 0.25, 0.6)
    ]
    shapes += [("ellipse", coat, -1, -1.55, 1, -0.55), ("ellipse", coat, 0.65, -2, 1.5, -1.25)]
    shapes += [("polygon", coat, 0.75, -1.8, 0.8, -2.3, 1.1, -1.9)]
    _shapes(canvas, STRANGER, x, y, scale, shapes)


def _cone(canvas: _Canvas, x: float, y: float, scale: float) -> None:
    orange = canvas.shade(_STRANGE_COLOURS[0])
    shapes = [("polygon", orange, -0.6, 0, -0.1, -1.8, 0.1, -1.8, 0.6, 0), ("rectangle", orange, -0.85, -0.2, 0.85, 0)]
    _shapes(canvas, STRANGER, x, y, scale, shapes)


def write_streets(folder: Path, seeds: range, size: tuple[int, int] = (256, 512), unknown: bool = False) -> None:
    """`images/`, `labels/` and the `encoding.txt` that explains the labels."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "encoding.txt").write_text(ENCODING + "\n")
    for seed in seeds:
        picture, mask = street_scene(seed, size, unknown)
        Image.fromarray(picture).save(folder / "images" / f"street{seed}.jpg", quality=92)
        Image.fromarray(mask).save(folder / "labels" / f"street{seed}.png", compress_level=1)
