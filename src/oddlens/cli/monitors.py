"""`fit`, `calibrate`, `export` and `info`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from oddlens.cli.options import Device, Encoding, Every, Model, OutFile, Overwrite, tell

Normal = Annotated[list[Path], Argument(metavar="NORMAL...", help="Folders of normal images, or videos.")]
Name = Annotated[str, Argument(metavar="M", help="A monitor file, or road or road-fast.")]
Colour = tuple[float, float, float] | None


class Per(StrEnum):
    frame = "frame"
    pixel = "pixel"


def fit(
    normal: Normal,
    out: OutFile,
    model: Model = None,
    score: Annotated[
        list[str] | None, Option(metavar="NAME", help="Such as hybrid or hybrid:alpha=0.5+gaussian. Repeat for more.")
    ] = None,
    head: Annotated[list[str] | None, Option(metavar="LAYER", help="The layer that gives the logits.")] = None,
    size: Annotated[tuple[int, int] | None, Option(metavar="HEIGHT WIDTH", help="The model's input size.")] = None,
    mean: Annotated[Colour, Option(metavar="R G B", help="The model's normalisation, for colours in 0..1.")] = None,
    std: Annotated[Colour, Option(metavar="R G B", help="Both default to the model's own, else ImageNet's.")] = None,
    encoding: Encoding = None,
    every: Every = 1,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Fit a monitor on normal images. With no model, a frozen DINOv2 backbone is used."""
    from oddlens.batches import open_source
    from oddlens.files import refuse_existing
    from oddlens.loading import new_monitor

    refuse_existing(out, overwrite)
    source = open_source(normal, encoding, every)
    settings: dict[str, Any] = {key: value for key, value in {"size": size, "mean": mean, "std": std}.items() if value}
    monitor = new_monitor(model, score or "default", device=device, head=head or (), **settings).fit(source)
    monitor.save(out)
    tell(f"Saved {out}. To get alarms, run `oddlens calibrate` on it with other normal frames.")


def calibrate(
    monitor: Name,
    normal: Normal,
    out: OutFile,
    false_alarms: Annotated[float, Option(metavar="P", help="The share of normal frames that may alarm.")] = 0.05,
    per: Annotated[Per, Option(help="What the budget counts.")] = Per.frame,
    region: Annotated[Path | None, Option(metavar="MASK", help="An image that is white where to watch.")] = None,
    model: Model = None,
    encoding: Encoding = None,
    every: Every = 1,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Set the alarm threshold, from normal frames that `fit` has not seen."""
    from oddlens.batches import open_source
    from oddlens.files import refuse_existing

    refuse_existing(out, overwrite)
    source = open_source(normal, encoding, every)
    loaded = _editable(monitor, model, device)
    if region:
        loaded.watch_region(region)
    decision = loaded.calibrate(source, false_alarms, per=per.value).decision
    loaded.save(out)
    tell(f"Saved {out}: threshold {decision.threshold:.4g}, from {decision.frames} frames.")


def export(
    monitor: Name,
    out: OutFile,
    int8: Annotated[bool, Option("--int8", help="Quantise to 8 bits.")] = False,
    normal: Annotated[
        Path | None, Option(help="Normal frames, on which --int8 sets its ranges and sets the threshold again.")
    ] = None,
    model: Model = None,
    every: Every = 1,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX file, from uint8 frames to score, classes, mask and alarm."""
    from oddlens import deploy
    from oddlens.files import refuse_existing

    refuse_existing(out, overwrite)
    deploy.export(_editable(monitor, model, "cpu"), out, int8=int8, normal=normal, every=every)
    tell(f"Saved {out}, and checked it against the library.")


def info(monitor: Name) -> None:
    """Show what a monitor file or an export holds."""
    from oddlens.describe import describe

    for label, value in describe(monitor).items():
        tell(f"{label:<12}{value}")


def _editable(name: str, model: str | None, device: str) -> Any:
    from oddlens.errors import InputError
    from oddlens.loading import load

    if name.lower().endswith(".onnx"):
        raise InputError(f"{name} is an export, which cannot be changed: give the monitor file that it came from.")
    return load(name, model, device=device)
