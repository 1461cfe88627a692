"""A frame with its scores, objects and verdict drawn on it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oddlens.objects import Finding
from oddlens.scanning.verdicts import Verdict
from oddlens.watcher import Watcher

# The longer side is brought into this range, so that the legend can be read and any viewer opens the file.
_SIDES = (320, 8192)
# Clear, then violet, red and yellow: brightness alone tells the order.
_STOPS = np.array(
    [(70, 20, 160, 0), (150, 30, 150, 110), (240, 60, 50, 160), (255, 170, 20, 180), (255, 250, 120, 190)]
)
_PALETTE = np.stack([np.interp(np.linspace(0, 4, 256), range(5), part) for part in _STOPS.T], 1).astype(np.uint8)
_OUTLINE, _QUIET, _ALARM, _DARK = (0, 255, 255), (25, 110, 60), (200, 20, 20), (25, 25, 25)


@dataclass(frozen=True)
class Scale:
    """The scores at the two ends of the colours. It depends on the monitor alone, so frames can be compared."""

    low: float
    high: float
    threshold: float | None

    @classmethod
    def of(cls, monitor: Watcher) -> "Scale":
        median, rare = monitor.normal_range or (0, 1)
        spread = max(rare - median, 1e-6)
        if monitor.decision is None:
            return cls(rare - spread / 4, rare + 1.5 * spread, None)
        threshold = monitor.decision.threshold
        reach = max(2 * (threshold - monitor.decision.outline), spread / 2)
        return cls(threshold - reach, threshold + reach, threshold)

    def levels(self, scores: Any) -> np.ndarray:
        levels = np.subtract(scores, self.low, dtype=np.float32)
        levels *= 255 / (self.high - self.low)
        return levels.clip(0, 255, out=levels).astype(np.uint8)


def draw_overlay(verdict: Verdict, scale: Scale) -> Image.Image:
    assert verdict.frame.pixels is not None
    image = Image.fromarray(verdict.frame.pixels.numpy())
    if verdict.score is not None:
        _tint(image, scale.levels(verdict.score))
    for finding in verdict.objects:
        _outline(image, finding)
    zoom = min(max(max(image.size), _SIDES[0]), _SIDES[1]) / max(image.size)
    if zoom != 1:
        image = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    size = max(12, max(image.size) // 70)
    pen = ImageDraw.Draw(image)
    labels = [(box["box"], box["class"], box["score"]) for box in verdict.answer.get("boxes", ())]
    for box, name, score in labels or [(found.box, found.mistaken_for, found.peak) for found in verdict.objects]:
        left, top, right, bottom = (zoom * side for side in box)
        if labels:
            odd = any(list(found.box) == box for found in verdict.objects)
            colour = _OUTLINE if odd else tuple(_PALETTE[scale.levels([score])[0], :3].tolist())
            pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=colour, width=1 + size // 8)
        text = f"{score:.3g}" if name is None else f"{name}{'' if labels else '?'} {score:.3g}"
        _caption(image, (round(left), round(top - 1.5 * size)), text, size, _DARK)
    _caption(image, (0, 0), _headline(verdict), size, {True: _ALARM, False: _QUIET, None: _DARK}[verdict.alarm])
    legend = _legend(scale, size)
    image.paste(legend, (image.width - legend.width, image.height - legend.height))
    return image


def _tint(image: Image.Image, levels: np.ndarray) -> None:
    heat = Image.fromarray(levels)
    # Most of a frame is normal and stays clear, so only the rest is blended.
    if box := heat.getbbox():
        heat = heat.crop(box)
        heat.putpalette(_PALETTE.tobytes(), "RGBA")
        heat = heat.convert("RGBA")
        image.paste(heat, box[:2], heat)


def _outline(image: Image.Image, finding: Finding) -> None:
    if finding.mask is not None:
        step = max(1, max(image.size) // 600)
        padded = np.pad(finding.mask, step)
        inner = padded[: -2 * step, step:-step] & padded[2 * step :, step:-step]
        inner &= padded[step:-step, : -2 * step] & padded[step:-step, 2 * step :]
        image.paste(_OUTLINE, finding.box, Image.fromarray(finding.mask & ~inner))


def _headline(verdict: Verdict) -> str:
    if verdict.frame.error is not None:
        return "ALARM: this frame could not be scored"
    reasons = ["unfamiliar scene"] * bool(verdict.unfamiliar)
    reasons += [f"{len(verdict.objects)} unknown"] * bool(verdict.objects)
    reasons += [f"{verdict.answer['class']}, score {verdict.peak:.3g}"] if "class" in verdict.answer else []
    state = {True: "ALARM", False: "no alarm", None: "not calibrated"}[verdict.alarm]
    return f"{state}: {', '.join(reasons)}" if reasons else state


def _caption(image: Image.Image, corner: tuple[int, int], text: str, size: int, ground: tuple[int, ...]) -> None:
    label = _label(text, size, ground)
    image.paste(label, (max(0, min(corner[0], image.width - label.width)), max(0, corner[1])))


@functools.lru_cache(64)
def _label(text: str, size: int, ground: tuple[int, ...]) -> Image.Image:
    label = Image.new("RGB", (round(_font(size).getlength(text) + size * 0.6), round(size * 1.4)), ground)
    ImageDraw.Draw(label).text((size * 0.3, size * 0.1), text, "white", _font(size))
    return label


@functools.lru_cache(8)
def _legend(scale: Scale, size: int) -> Image.Image:
    width, margin = 14 * size, size // 2
    legend = Image.new("RGB", (width + 2 * margin, round(2.6 * size)), _DARK)
    legend.paste(Image.fromarray(_PALETTE[None, :, :3]).resize((width, round(0.7 * size))), (margin, margin))
    pen = ImageDraw.Draw(legend)
    marks = [(0.0, f"{scale.low:.3g}", "la"), (1.0, f"{scale.high:.3g}", "ra")]
    marks += [(0.5, "score" if scale.threshold is None else f"alarm {scale.threshold:.3g}", "ma")]
    for share, text, anchor in marks:
        pen.text((margin + share * width, 1.3 * size), text, "white", _font(size), anchor)
    if scale.threshold is not None:
        pen.line([(margin + width / 2, margin / 2), (margin + width / 2, 1.3 * size)], _OUTLINE, 2)
    return legend


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)
