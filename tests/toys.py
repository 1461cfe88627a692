"""Small models and pictures whose right answers are plain to see."""

import json
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import oddlens
from oddlens.cli import app
from oddlens.models import UNet
from oddlens.preprocess import Preprocess

RAW = Preprocess(mean=(0, 0, 0), std=(1, 1, 1))


def segmenter(stride=1, width=8, classes=3):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, width, stride, stride), nn.BatchNorm2d(width), nn.Tanh(), nn.Conv2d(width, classes, 1)]
    return nn.Sequential(*layers).eval()


def classifier():
    return nn.Sequential(*segmenter(4)[:3], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def frame(seed=0, size=(48, 64), square=None):
    """Grey noise, with a magenta `square` (left, top, right, bottom) as the unknown."""
    pixels = np.random.default_rng(seed).integers(90, 150, (*size, 3), np.uint8)
    if square:
        pixels[square[1] : square[3], square[0] : square[2]] = (255, 0, 255)
    return pixels


def frames(seeds, size=(48, 64)):
    return [frame(seed, size) for seed in seeds]


def watching(model=None, score="mahalanobis", **settings):
    """A fitted and calibrated monitor, whose threshold leaves room for JPEG's and H.264's losses."""
    monitor = oddlens.Monitor(model or segmenter(), score, **settings).fit(frames(range(4)))
    monitor.calibrate(frames(range(10, 30)))
    level = 1.5 * monitor.decision.threshold
    monitor.decision = monitor.decision.model_copy(update={"threshold": level, "outline": level, "scene_limit": level})
    return monitor


def own_unet():
    """A model that a monitor file can hold."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return UNet(3, (8, 8)).eval()


def write_frames(folder, pictures):
    for name, pixels in pictures.items() if isinstance(pictures, dict) else enumerate(pictures):
        path = folder / (name if isinstance(name, str) else f"{name}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def write_clip(path, pictures, milliseconds=None, rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("libx264", 10, options={"qp": "1", "preset": "veryfast"})
        codec = stream.codec_context
        codec.height, codec.width = pictures[0].shape[:2]
        codec.pix_fmt, codec.time_base = "yuv444p", Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(pictures):
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            picture.pts, picture.time_base = milliseconds[number] if milliseconds else 100 * number, Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def findings(out):
    return [json.loads(line) for line in (out / "findings.jsonl").read_text().splitlines()]


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, **settings):
    """Another process, which must succeed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
