"""The command line: arguments and progress. Commands import torch only when they run."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import typer

from oddlens.cli import demo, evaluate, monitors, scan, train

app = typer.Typer(
    help="Show where a vision model is looking at something it does not know.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _command(job: Callable[..., None]) -> None:
    @functools.wraps(job)
    def run(*args: Any, **kwargs: Any) -> None:
        from oddlens import distributed
        from oddlens.errors import OddlensError, first_line
        from oddlens.progress import showing_progress

        # oddlens has its own limit on pixels, with its own message.
        warnings.filterwarnings("ignore", message=".*decompression bomb")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        try:
            with distributed.joined(), showing_progress():
                job(*args, **kwargs)
        except OddlensError as error:
            _fail(" ".join(str(error).splitlines()))
        except OSError as error:
            place = f" at {error.filename}" if error.filename else ""
            _fail(f"{error.strerror or first_line(error)}{place}: check the path, its permissions and the free space.")

    app.command()(run)


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    raise typer.Exit(1)


for _job in (
    scan.scan,
    monitors.fit,
    monitors.calibrate,
    evaluate.evaluate,
    train.train,
    monitors.export,
    monitors.info,
    demo.demo,
):
    _command(_job)


def main() -> None:
    app(prog_name="oddlens")
