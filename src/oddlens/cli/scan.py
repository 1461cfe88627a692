"""`scan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from oddlens.cli.options import Device, Model, MonitorName, Overwrite, run_folder, tell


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
    from oddlens import scanning
    from oddlens.errors import InputError
    from oddlens.loading import load

    scanning.sources.find_sources(inputs)  # a mistyped path should not wait for the model
    name = f"scan-{inputs[0].resolve().stem}"
    out = out or run_folder(name, lambda folder: overwrite or not (folder / scanning.FINDINGS).exists())
    watcher = load(monitor, model, device=device)
    if region not in (None, "road"):
        watcher.watch_region(region)
    on_road = region == "road"
    frames, alarms, errors = scanning.scan(
        watcher,
        inputs,
        out,
        maps=maps,
        overlays=overlays,
        on_road=on_road,
        consecutive=consecutive,
        overwrite=overwrite,
    )
    verdict = "no alarms possible until `oddlens calibrate`" if watcher.decision is None else f"{alarms} with an alarm"
    tell(f"Scanned {frames} frame{'s' * (frames != 1)}, {verdict}. Results: {out}")
    if errors:
        raise InputError(f"{errors} of the inputs could not be scanned: see `error` in {out / scanning.FINDINGS}.")
