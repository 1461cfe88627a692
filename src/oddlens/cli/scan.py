"""`scan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oddlens.cli.options import Device, Model, MonitorName, Overwrite


def scan(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Images, folders and videos.")],
    out: Annotated[Path | None, Option(help="The folder for the results. [default: runs/scan-<input>]")] = None,
    monitor: MonitorName = "road",
    model: Model = None,
    maps: Annotated[bool, Option("--maps", help="Also save each score map as float32 .npy.")] = False,
    overlays: Annotated[bool, Option(help="Draw the results on the images and videos.")] = True,
    region: Annotated[
        str | None,
        Option(metavar="MASK|road", help="Watch only where a mask image is white, or on and touching the road."),
    ] = None,
    consecutive: Annotated[
        int, Option(min=1, metavar="N", help="Report an object once it has been in N frames in a row.")
    ] = 1,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Find the unknown in images, folders and video. An interrupted scan resumes."""
    from oddlens import distributed, scanning
    from oddlens.errors import InputError
    from oddlens.loading import load

    out = out or Path("runs") / f"scan-{inputs[0].resolve().stem}"
    sources = scanning.find_sources(inputs, out)
    watcher = load(monitor, model, device=device)
    if region not in (None, "road"):
        watcher.watch_region(region)
    options = scanning.Options(maps=maps, overlays=overlays, on_road=region == "road", consecutive=consecutive)
    summary = scanning.scan(watcher, sources, out, options, overwrite=overwrite)
    if distributed.rank() == 0:
        alarms = (
            "no alarms possible until `oddlens calibrate`"
            if watcher.decision is None
            else f"{summary.alarms} with an alarm"
        )
        print(f"Scanned {summary.frames} frames, {alarms}. Results: {out}")
    if summary.errors:
        raise InputError(
            f"{summary.errors} of the files could not be scanned: see `error` in {out / 'findings.jsonl'}."
        )
