"""Writes an evaluation's folder. Nothing appears in it until every file is complete."""

import base64
import io
import json
import os
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from oddlens import distributed
from oddlens.errors import InputError
from oddlens.evaluation.summary import Evaluation
from oddlens.files import atomic_folder, refuse_existing
from oddlens.report import charts, pictures
from oddlens.report.canvas import styled
from oddlens.report.tables import tables

_FIGURES = {
    "calibration": charts.calibration,
    "scenes": pictures.scenes,
    "distributions": charts.distributions,
    "geometry": charts.geometry,
    "roc": charts.roc,
    "conditions": charts.conditions,
    "precision-recall": charts.precision_recall,
    "sweep": charts.sweep,
    "misses": pictures.misses,
    "false-alarms": pictures.false_alarms,
}


def refuse_output(out: Path, overwrite: bool) -> None:
    """Call it before evaluating, so that a refusal comes before the work."""
    if any(path.is_file() for path in (out, *out.parents)):
        raise InputError(f"{out} is a file, or lies inside one: give a folder for the results.")
    refuse_existing(out, overwrite)


def write_report(
    found: Evaluation, out: str | os.PathLike[str], *, title: str = "", pdf: bool = False, overwrite: bool = False
) -> Path:
    """Fills `out` with results.json, report.html, figures/ and tables/, and returns the page's path.

    Figures are PNG, and with `pdf` also PDF. Under torchrun, the first process writes.
    """
    folder = Path(out)
    if distributed.rank() == 0:
        refuse_output(folder, overwrite)
        with atomic_folder(folder) as scratch:
            _write(found, scratch, title or found.results["data"]["name"], pdf)
    return folder / "report.html"


def _write(found: Evaluation, folder: Path, title: str, pdf: bool) -> None:
    (folder / "results.json").write_text(json.dumps(found.results, indent=2, allow_nan=False) + "\n")
    for name in ("figures", "tables"):
        (folder / name).mkdir()
    made = tables(found.results)
    for name, table in made.items():
        table.write_csv(folder / "tables" / f"{name}.csv")
    images = {}
    with styled():
        for name, draw in _FIGURES.items():
            if (figure := draw(found)) is not None:
                for suffix in ("png", "pdf") if pdf else ("png",):
                    figure.savefig(folder / "figures" / f"{name}.{suffix}")
                images[name] = _embedded(folder / "figures" / f"{name}.png")
    templates = Environment(
        loader=PackageLoader("oddlens.report", ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = templates.get_template("page.html").render(
        title=title, found=found, tables=made, images=images, **found.results
    )
    (folder / "report.html").write_text(page, encoding="utf-8", errors="replace")


def _embedded(path: Path) -> str:
    """As WebP, which is a fifth of the size."""
    packed = io.BytesIO()
    with Image.open(path) as image:
        image.convert("RGB").save(packed, "WEBP", quality=88, method=0)
    return "data:image/webp;base64," + base64.b64encode(packed.getvalue()).decode()
