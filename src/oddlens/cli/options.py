"""Options that several commands share."""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already at the output path.")]
Model = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="A checkpoint from `train`, a timm, torchvision or Hugging Face name, or package.module:function.",
    ),
]
MonitorName = Annotated[
    str, Option("--monitor", metavar="M", help="A monitor file, an exported .onnx, or road or road-fast.")
]
Encoding = Annotated[str | None, Option(help="What the masks' values mean, where the folder's layout does not say.")]
Every = Annotated[int, Option(min=1, metavar="N", help="Use every Nth frame. Neighbouring frames add little.")]
OutFile = Annotated[Path, Option(help="The file to write.")]
OutFolder = Annotated[Path, Option(help="The folder for the results.")]


def run_folder(name: str, usable: Callable[[Path], bool]) -> Path:
    """`runs/name`, else the first usable of `runs/name-2`, `runs/name-3` and so on."""
    return next(filter(usable, (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))))


def tell(message: str) -> None:
    """Print once, however many processes there are."""
    from oddlens import distributed

    if distributed.rank() == 0:
        print(message)
