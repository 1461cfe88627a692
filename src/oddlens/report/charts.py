"""The report's charts. Each returns None where the evaluation has nothing for it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oddlens.evaluation.summary import CONDITIONS, Curves, Evaluation
from oddlens.metrics.calibration import BINS
from oddlens.report.canvas import add_legend, colour, label, legend_height, line_style, panels
from oddlens.report.tables import COLUMNS

_MEASURES = ("auroc", "fpr95", "fpr98")
_MOST_NAMED_CLASSES = 20


def calibration(found: Evaluation) -> Figure | None:
    if not found.reliability:
        return None
    figure, ((diagram, histogram),) = panels(1, 2, 3.4, legend_height(len(found.reliability)))
    diagram.plot([0, 1], [0, 1], ":", color="grey")
    for number, each in enumerate(found.reliability.values()):
        filled = each.shares > 0
        diagram.plot(each.confidence[filled], each.accuracy[filled], marker=".", **line_style(number))
        histogram.stairs(each.shares, np.linspace(0, 1, BINS + 1), **line_style(number))
    diagram.set(title="Reliability", xlabel="confidence", ylabel="accuracy")
    histogram.set(title="Confidence", xlabel="confidence", ylabel="share")
    add_legend(figure, diagram.lines[1:], (f"{name}, ECE {each.ece:.1%}" for name, each in found.reliability.items()))
    return figure


def distributions(found: Evaluation) -> Figure:
    count, sets = len(found.histograms), list(found.curves)
    columns = count if count < 4 else 2 if count == 4 else 3 if count < 10 else 4
    figure, axes = panels(-(-count // columns), columns, 2.8 if count < 4 else 1.9, legend_height(1 + len(sets)))
    for panel, (name, histogram) in zip(axes.flat, found.histograms.items(), strict=False):
        panel.stairs(histogram.normal, histogram.edges, fill=True, color=colour(0), alpha=0.4)
        for number, shares in enumerate(histogram.unknown.values(), 1):
            panel.stairs(shares, histogram.edges, **line_style(number))
        panel.set(title=label(name, 100 // columns), yticks=[])
        panel.locator_params("x", nbins=5)
    for panel in axes.flat[count:]:
        panel.set_visible(False)
    add_legend(figure, axes[0, 0].patches, ["normal", *(f"unknown: {name}" for name in sets)])
    return figure


def geometry(found: Evaluation) -> Figure | None:
    if found.geometry is None:
        return None
    labels, planes = found.geometry.labels, found.geometry.planes
    classes, names = np.unique(labels), found.results["data"]["classes"]
    named = [c for c in classes if len(names) > classes[-1] and len(classes) <= _MOST_NAMED_CLASSES]
    figure, (row,) = panels(1, len(planes), 3.5, legend_height(len(named) + 1))
    for panel, ((across, up), points) in zip(row, planes.items(), strict=True):
        colours = [colour(int(each)) for each in labels]
        panel.scatter(*points[: len(labels)].T, s=6, c=colours, linewidths=0, alpha=0.7, rasterized=True)
        unknown = panel.scatter(
            *points[len(labels) :].T, s=6, c="k", marker="x", linewidths=0.4, alpha=0.6, rasterized=True
        )
        panel.set(xlabel=across, ylabel=up)
    dots = [row[0].plot([], [], "o", color=colour(int(each)))[0] for each in named]
    add_legend(figure, [*dots, unknown], [*(names[each] for each in named), "unknown"])
    return figure


def _draw_roc(panel: Axes, curves: Sequence[Curves]) -> None:
    for number, curve in enumerate(curves):
        panel.plot(np.r_[0, curve.fpr, 1], np.r_[0, curve.tpr, 1], **line_style(number))
    panel.set(xlabel="normals flagged (FPR)", ylabel="unknowns caught (TPR)")


def roc(found: Evaluation) -> Figure:
    figure, axes = panels(len(found.curves), 2, 3.5, legend_height(len(found.scores)))
    for (whole, tail), (name, curves) in zip(axes, found.curves.items(), strict=True):
        for panel in (whole, tail):
            _draw_roc(panel, list(curves.values()))
        for rate in (0.95, 0.98):
            tail.axhline(rate, color="grey", linestyle=":", linewidth=0.8)
        reach = min(1, 1.3 * max(entry["sets"][name]["fpr98"] for entry in found.scores.values()) + 0.005)
        whole.set(title=label(name))
        tail.set(title="High recall", xlim=(-0.02 * reach, reach), ylim=(0.9, 1.002))
    add_legend(figure, axes[0, 0].lines, found.scores)
    return figure


def precision_recall(found: Evaluation) -> Figure:
    count = len(found.curves)
    figure, axes = panels(-(-count // 2), min(2, count), 3.5, legend_height(len(found.scores)))
    for panel, (name, curves) in zip(axes.flat, found.curves.items(), strict=False):
        for number, curve in enumerate(curves.values()):
            panel.plot(curve.tpr, curve.precision, **line_style(number))
        panel.set(title=label(name), xlabel="recall", ylabel="precision", ylim=(0, None))
    for panel in axes.flat[count:]:
        panel.set_visible(False)
    add_legend(figure, axes[0, 0].lines, found.scores)
    return figure


def conditions(found: Evaluation) -> Figure:
    count = len(found.scores)
    figure, axes = panels(len(found.curves), len(_MEASURES), 2.7, legend_height(count))
    places, width = np.arange(len(CONDITIONS)), 0.8 / count
    for row, name in zip(axes, found.curves, strict=True):
        for panel, key in zip(row, _MEASURES, strict=True):
            for number, entry in enumerate(found.scores.values()):
                heights = np.array([entry["sets"][name]["conditions"][each][key] for each in CONDITIONS], float)
                panel.bar(places - 0.4 + (number + 0.5) * width, 100 * heights, width, color=colour(number))
            panel.set_xticks(places, [each.replace("_", "\n") for each in CONDITIONS])
            panel.set(title=f"{COLUMNS[key][0]} on {label(name, 26)}, %", xlim=(-0.5, len(places) - 0.5))
    add_legend(figure, axes[0, 0].containers, found.scores)
    return figure


def sweep(found: Evaluation) -> Figure | None:
    rows = found.results.get("sweep")
    if not rows:
        return None
    sets, ranks = (list(dict.fromkeys(row[key] for row in rows)) for key in ("set", "rank"))
    figure, axes = panels(len(sets), len(_MEASURES), 2.7, legend_height(len(ranks)))
    for panel_row, name in zip(axes, sets, strict=True):
        for panel, key in zip(panel_row, _MEASURES, strict=True):
            for number, rank in enumerate(ranks):
                own = [(row["alpha"], 100 * row[key]) for row in rows if (row["set"], row["rank"]) == (name, rank)]
                panel.plot(*zip(*own, strict=True), marker=".", **line_style(number))
            panel.set(title=f"{COLUMNS[key][0]} on {label(name, 26)}, %", xlabel="alpha (0 is energy, 1 is NECO)")
    add_legend(figure, axes[0, 0].lines, (f"rank {rank}" for rank in ranks))
    return figure
