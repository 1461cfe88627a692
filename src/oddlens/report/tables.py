"""The report's tables, each made once for the page, the terminal and CSV."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Each key of results.json with its heading, its format, and whether larger (1) or smaller (-1) is better.
COLUMNS = {
    "auroc": ("AUROC", "%", 1),
    "ap": ("AP", "%", 1),
    "ap_normal_positive": ("AP, normals positive", "%", 1),
    "fpr95": ("FPR95", "%", -1),
    "fpr98": ("FPR98", "%", -1),
    "fpr95_normal_positive": ("FPR95, normals positive", "%", -1),
    "normal_mean": ("ID mean", ".4g", 0),
    "unknown_mean": ("OOD mean", ".4g", 0),
    "siou": ("sIoU", "%", 1),
    "ppv": ("PPV", "%", 1),
    "mean_f1": ("mean F1", "%", 1),
    "miou": ("mIoU", "%", 0),
    "iou": ("IoU", "%", 0),
    "accuracy": ("accuracy", "%", 0),
    "map": ("mAP", "%", 0),
    "map50": ("mAP50", "%", 0),
    "ece": ("ECE", "%", -1),
    "temperature": ("temperature", ".3g", 0),
    "passes": ("passes", "d", 0),
    "ms_per_frame": ("ms a frame", ".1f", 0),
    "nc1": ("NC1", ".3f", 0),
    "nc2_norms": ("NC2, norms", ".3f", 0),
    "nc2_angles": ("NC2, angles", ".3f", 0),
    "nc3": ("NC3", ".3f", 0),
    "nc4": ("NC4", ".3f", 0),
}
_MAIN = ("auroc", "ap", "fpr95", "fpr98", "normal_mean", "unknown_mean", "siou", "ppv", "mean_f1")
_RANKING = ("auroc", "ap", "ap_normal_positive", "fpr95", "fpr98", "fpr95_normal_positive")


@dataclass(frozen=True)
class Table:
    """Each row has text under `labels`, figures under `keys`, and perhaps their `intervals`."""

    labels: tuple[str, ...]
    keys: tuple[str, ...]
    rows: list[dict[str, Any]]

    @classmethod
    def of(cls, labels: Iterable[str], keys: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> "Table":
        """Without the columns that no row fills."""
        filled = [dict(row) for row in rows]
        return cls(tuple(labels), tuple(key for key in keys if any(key in row for row in filled)), filled)

    @property
    def headings(self) -> list[str]:
        return [*self.labels, *(COLUMNS[key][0] for key in self.keys)]

    @staticmethod
    def shown(key: str, value: float | None) -> str:
        style = COLUMNS[key][1]
        return "-" if value is None else f"{100 * value:.2f}" if style == "%" else format(value, style)

    def part(self, name: str) -> "Table":
        """The rows with this first label, without it."""
        return Table(self.labels[1:], self.keys, [row for row in self.rows if row[self.labels[0]] == name])

    def is_best(self, row: Mapping[str, Any], key: str) -> bool:
        sign = COLUMNS[key][2]
        values = {sign * other[key] for other in self.rows if other.get(key) is not None}
        return len(values) > 1 and row.get(key) is not None and sign * row[key] == max(values)

    def __str__(self) -> str:
        """As Markdown, with aligned columns."""
        lines = [self.headings]
        for row in self.rows:
            lines.append([*(str(row[label]) for label in self.labels), *(self.shown(k, row.get(k)) for k in self.keys)])
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)

    def write_csv(self, path: Path) -> None:
        """Fractions at full precision, with the ends of each interval in columns of their own."""
        bounded = [key for key in self.keys if any(key in row.get("intervals", {}) for row in self.rows)]
        # The byte-order mark makes Excel read other scripts rightly.
        with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*self.labels, *self.keys, *(f"{key}_{end}" for key in bounded for end in ("low", "high"))])
            for row in self.rows:
                ends = [end for key in bounded for end in row.get("intervals", {}).get(key, (None, None))]
                writer.writerow([*(_as_text(row[label]) for label in self.labels), *map(row.get, self.keys), *ends])


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    risky = isinstance(value, str) and (value[:1].isspace() or value.startswith(("=", "+", "-", "@")))
    return f"'{value}" if risky else value


def main_table(results: Mapping[str, Any]) -> Table:
    """Table I of the Energy-Aware NECO paper, extended. With several unknown sets it holds their mean."""
    keys: tuple[str, ...]
    if results["level"] == "pixels":
        keys = (*_MAIN, "miou", "passes", "ms_per_frame")
    else:
        keys = (*_MAIN[:4], "fpr95_normal_positive", *_MAIN[4:], "accuracy", "map", "map50", "passes", "ms_per_frame")
    return Table.of(["score"], keys, ({"score": name, **entry} for name, entry in results["scores"].items()))


def tables(results: Mapping[str, Any]) -> dict[str, Table]:
    """By file name. Those with no rows are left out."""
    by_set = [
        {"set": name, "score": score, **entry["sets"][name]}
        for name in results["sets"]
        for score, entry in results["scores"].items()
    ]
    means = [{"set": "mean of the sets", "score": score, **entry} for score, entry in results["scores"].items()]
    predictors = [{"predictor": name, **entry} for name, entry in results["predictors"].items()]
    class_iou = results["predictors"].get("model", {}).get("class_iou", {})
    found = {
        "scores": main_table(results),
        "sets": Table.of(["set", "score"], (*_RANKING, *_MAIN[4:]), by_set + means * (len(results["sets"]) > 1)),
        "conditions": Table.of(
            ["set", "condition", "score"],
            _RANKING,
            (
                {"set": row["set"], "condition": condition, "score": row["score"], **measured}
                for row in by_set
                for condition, measured in row["conditions"].items()
            ),
        ),
        "predictors": Table.of(["predictor"], ("miou", "accuracy", "map", "map50", "ece", "temperature"), predictors),
        "classes": Table.of(["class"], ["iou"], ({"class": name, "iou": iou} for name, iou in class_iou.items())),
        "collapse": Table.of([], COLUMNS, filter(None, [results.get("collapse")])),
        "sweep": Table.of(["set", "rank", "alpha"], _RANKING, results.get("sweep", [])),
    }
    return {name: table for name, table in found.items() if table.rows}
