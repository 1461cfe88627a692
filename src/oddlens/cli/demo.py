"""`demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from oddlens.cli.options import Device, Overwrite, run_folder


def demo(
    out: Annotated[Path | None, Option(help="The folder for the results. [default: runs/demo]")] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Train, fit, evaluate and scan on drawn streets, with no download."""
    from oddlens.demo import run_demo
    from oddlens.files import refuse_existing

    out = out or run_folder("demo", lambda folder: overwrite or not folder.exists())
    refuse_existing(out, overwrite)
    print(run_demo(out, device, overwrite))
