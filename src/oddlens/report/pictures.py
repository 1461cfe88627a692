"""The report's figures that show the data itself."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oddlens.evaluation.gallery import View
from oddlens.evaluation.summary import Evaluation
from oddlens.evidence import UNKNOWN
from oddlens.report.canvas import WIDTH, label, panels

# For normal, UNKNOWN (-2) and VOID (-1), so that labels index it.
_TRUTH_COLOURS = np.array([(35, 45, 75), (255, 160, 30), (150, 150, 150)], np.uint8)
_MOST_MAPS = 4
_COLUMNS = 4


def _grid(rows: int, columns: int, views: Sequence[View], titles: float) -> tuple[Figure, np.ndarray]:
    aspect = max(view.image.shape[0] / view.image.shape[1] for view in views)
    figure, axes = panels(rows, columns, WIDTH / columns * min(aspect, 1.2) + titles, 0.2)
    for panel in axes.flat:
        panel.set_axis_off()
    return figure, axes


def _show_map(panel: Axes, found: Evaluation, view: View, score: str) -> None:
    """A score keeps one colour scale throughout the report: that of its histogram."""
    assert view.maps is not None
    low, high = found.histograms[score].edges[[0, -1]]
    panel.imshow(view.maps[score], cmap="magma", vmin=low, vmax=high)


def _shown_scores(found: Evaluation) -> list[str]:
    """The deciding score, the first baseline, and then the best by AUROC."""
    names = list(found.scores)
    baselines = [name for name in names if found.scores[name]["passes"] > 1]
    best = sorted(names, key=lambda name: -found.scores[name]["auroc"])
    return list(dict.fromkeys([names[0], *baselines[:1], *best]))[:_MOST_MAPS]


def scenes(found: Evaluation) -> Figure | None:
    if not found.scenes:
        return None
    shown = _shown_scores(found)
    figure, axes = _grid(len(found.scenes), 2 + len(shown), found.scenes, 0.05)
    for (photo, truth, *maps), view in zip(axes, found.scenes, strict=True):
        photo.imshow(view.image)
        truth.imshow(_TRUTH_COLOURS[np.minimum(np.asarray(view.truth), 0)])
        for panel, score in zip(maps, shown, strict=True):
            _show_map(panel, found, view, score)
    for panel, title in zip(axes[0], ["picture", "truth", *shown], strict=True):
        panel.set_title(label(title, 130 // len(axes[0])))
    return figure


def _mistakes(found: Evaluation, views: Sequence[View], mark: Callable[[Axes, View], None]) -> Figure | None:
    if not views:
        return None
    with_maps = views[0].maps is not None
    figure, axes = _grid(2, _COLUMNS, views, 0.15) if with_maps else _grid(1, 2 * _COLUMNS, views, 0.1)
    for number, view in enumerate(views):
        axes[0, number].imshow(view.image)
        axes[0, number].set_title(f"{number + 1}: score {view.value:.3g}")
        if view.truth is not None:
            _show_map(axes[1, number], found, view, next(iter(found.scores)))
            for panel in axes[:, number]:
                mark(panel, view)
    return figure


def _outline_unknowns(panel: Axes, view: View) -> None:
    unknown = np.asarray(view.truth) == UNKNOWN
    if unknown.any() and min(unknown.shape) > 1:
        panel.contour(unknown, [0.5], colors="cyan", linewidths=0.7)


def _ring_peak(panel: Axes, view: View) -> None:
    assert view.maps is not None
    normal = np.where(np.asarray(view.truth) >= 0, next(iter(view.maps.values())), -np.inf)
    row, column = np.unravel_index(normal.argmax(), normal.shape)
    panel.plot(column, row, "o", color="cyan", fillstyle="none", markersize=16, scalex=False, scaley=False)


def misses(found: Evaluation) -> Figure | None:
    return _mistakes(found, found.misses, _outline_unknowns)


def false_alarms(found: Evaluation) -> Figure | None:
    return _mistakes(found, found.false_alarms, _ring_peak)
