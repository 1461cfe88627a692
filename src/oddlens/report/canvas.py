"""What all the figures share."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

WIDTH = 10.0  # inches
_STYLE = {
    "text.parse_math": False,  # a "$" in a file or class name stays a "$"
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "savefig.dpi": 120,
}
_LONGEST_LABEL = 44


@contextmanager
def styled() -> Iterator[None]:
    """Our style, whatever the user's matplotlibrc says. Figures are both drawn and saved inside it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(rows: int, columns: int, height: float, extra: float = 0.0) -> tuple[Figure, np.ndarray]:
    """A figure and its axes `[rows, columns]`. `height` is each row's, and `extra` is room for a legend."""
    figure = Figure((WIDTH, rows * height + extra), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def label(name: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's name as one short, printable line."""
    text = "".join(letter if letter.isprintable() else "?" for letter in name)
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-(longest // 2) :]}"


def colour(number: int) -> Any:
    """Ten strong colours, then their ten pale partners."""
    return matplotlib.colormaps["tab20"](2 * number % 20 + number // 10 % 2)


def line_style(number: int) -> dict[str, Any]:
    return {"color": colour(number), "linestyle": ("-", "--", ":")[number // 20 % 3], "linewidth": 1.3}


def legend_height(entries: int) -> float:
    return 0.1 + 0.2 * -(-entries // 4)


def add_legend(figure: Figure, handles: Iterable[Any], names: Iterable[str]) -> None:
    figure.legend(list(handles), [label(name, 34) for name in names], loc="outside lower center", ncols=4)
