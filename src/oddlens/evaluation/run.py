"""`evaluate`: one pass over the data, with one forward pass a picture for all of a monitor's scores."""

import copy
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens import __version__, distributed
from oddlens.data.splits import Split
from oddlens.errors import InputError, ModelError
from oddlens.evaluation.baselines import Answer, Baseline
from oddlens.evaluation.geometry import collapse, geometry, sweep
from oddlens.evaluation.protocol import Data, Frames, Protocol, labelled_for, make_protocol
from oddlens.evaluation.quality import MODEL
from oddlens.evaluation.record import Record
from oddlens.evaluation.smiyc import SavedMaps
from oddlens.evaluation.summary import Evaluation, alarm_shares, mean_of, plain, rank_scores, ranked_sets
from oddlens.evaluation.temperature import Temperature
from oddlens.evaluation.timing import Stopwatch
from oddlens.monitor import Monitor
from oddlens.result import Result
from oddlens.watcher import Watcher, peaks

RESULTS_FORMAT = 1


def with_scores(
    monitor: Watcher,
    names: Sequence[str] | Mapping[str, str],
    normal: Data | None = None,
    *,
    encoding: str | None = None,
    hold_out: Iterable[str | int] = (),
) -> Monitor:
    """A monitor on the same model with these scores, or with its own if there are no `names`. A dict labels them.

    With `normal`, every score is fitted on it. Without, a name is one of the monitor's own or needs no fit.
    """
    if not isinstance(monitor, Monitor):
        raise InputError("An export holds its scores alone: give the monitor file to choose or fit others.")
    own, wiring = monitor.scores, monitor.adapter.wiring
    asked = names if isinstance(names, Mapping) else {name: name for name in names or own}
    fitted = {name: score for name, score in own.items() if score.fitted}
    chosen = {name: fitted.get(request, request) for name, request in asked.items()}
    changed = Monitor(
        monitor.model,
        copy.deepcopy(chosen),
        preprocess=monitor.preprocess,
        head=wiring.heads,
        class_names=monitor.class_names,
    )
    if normal is not None:
        return changed.fit(labelled_for(monitor, normal, encoding, hold_out))
    changed.wire(wiring)
    for name in chosen:
        if not changed.scores[name].fitted:
            raise InputError(
                f"The score {name} has to be fitted, and the monitor lacks it: give normal images with --fit."
            )
    if next(iter(asked.values())) == next(iter(own)):
        changed.decision, changed.region = monitor.decision, monitor.region
    return changed


def evaluate(
    monitor: Watcher,
    data: Data,
    unknown: Data | Sequence[Data] = (),
    *,
    encoding: str | None = None,
    hold_out: Iterable[str | int] = (),
    baselines: Sequence[Baseline] = (),
    temperatures: Mapping[str, nn.Module] | None = None,
    track: str | None = None,
) -> Evaluation:
    """Rank the normals of `data` against its own unknowns, and against those of each `unknown` set.

    In an `unknown` set without masks, every picture or detection is unknown. `hold_out` makes classes of `data`
    unknown. `temperatures` come from `fit_temperatures`. `track` adds SegmentMeIfYouCan's object metrics.
    """
    others = [unknown] if isinstance(unknown, str | os.PathLike | Split) else unknown
    protocol = make_protocol(monitor, data, others, encoding, hold_out)
    if track and protocol.level != "pixels":
        raise InputError("Object metrics need a segmenter's maps and masks in every set: leave out --track.")
    with torch.no_grad(), tempfile.TemporaryDirectory(prefix="oddlens-maps-") as folder:
        maps = SavedMaps(Path(folder), track) if track else None
        run = _Pass(monitor, protocol, baselines, temperatures or {}, maps)
        for place, tally in enumerate(run.record.tallies):
            for frames in protocol.frames(place, monitor.device):
                run.add(place, frames)
            tally.finish()
        return run.conclude()


class _Pass:
    def __init__(
        self,
        monitor: Watcher,
        protocol: Protocol,
        baselines: Sequence[Baseline],
        temperatures: Mapping[str, nn.Module],
        maps: SavedMaps | None,
    ) -> None:
        self.monitor, self.protocol, self.temperatures, self.maps = monitor, protocol, temperatures, maps
        self.baselines = {baseline.name: baseline for baseline in baselines}
        self.record, self.stopwatch = Record(protocol), Stopwatch(monitor.device)
        self.sources: dict[str, str] = {}  # the baseline that gives a score

    def add(self, place: int, frames: Frames) -> None:
        protocol, count = self.protocol, len(frames.numbers)
        try:
            with self.stopwatch.timing_scores(self.monitor, count):
                result = self.monitor(frames.pictures)
        except ModelError as error:
            raise ModelError(f"{protocol.sets[place].name}/{frames.examples[0].name}: {error}") from error
        answers = {}
        for name, baseline in self.baselines.items():
            with self.stopwatch.timing(name, count):
                answers[name] = baseline(frames.pictures)
            self.sources |= dict.fromkeys(answers[name].scores, name)
        scores = self._scores(frames, result, answers)
        self.record.add(protocol, place, frames, result, scores)
        if place == 0 and protocol.has_classes_of(result):
            self.record.quality.add(protocol, frames, result, answers, self.temperatures)
        for image, example in enumerate(frames.examples if self.maps else ()):
            assert self.maps is not None
            own = {name: score[image] for name, score in scores.items()}
            self.maps.add(place, frames.numbers[image], own, np.asarray(example.labels))

    def _scores(self, frames: Frames, result: Result, answers: Mapping[str, Answer]) -> dict[str, Tensor]:
        """Every score, with one value for each item that is ranked."""
        scores = dict(result.scores)
        for name, score in (pair for answer in answers.values() for pair in answer.scores.items()):
            if name in scores:
                raise InputError(f"Two scores are named {name}: rename one.")
            size = frames.pictures.shape[1:3]
            scores[name] = F.interpolate(score[:, None], size, mode="bilinear")[:, 0] if score.ndim == 3 else score
        if self.protocol.level == "pixels":
            return scores
        join = torch.cat if self.protocol.level == "boxes" else peaks
        return {name: join(score) for name, score in scores.items()}

    def conclude(self) -> Evaluation:
        protocol, record = self.protocol, self.record.merge_processes()
        places = ranked_sets(protocol, record)
        data, notes = protocol.sets[0], [f"{split.name}: {note}" for split in protocol.sets for note in split.notes]
        results: dict[str, Any] = {
            "format": RESULTS_FORMAT,
            "oddlens": __version__,
            "level": protocol.level,
            "data": {"name": data.name, "frames": len(data), "classes": protocol.class_names or data.class_names},
            "sets": {name: self._describe(place) for name, place in places.items()},
            "scores": {},
            "predictors": record.quality.summary(protocol, notes),
            "notes": notes,
        }
        found = Evaluation(results, reliability=record.quality.reliability)
        found.scenes, found.misses, found.false_alarms = map(record.gallery.views, ("scenes", "misses", "false"))
        rank_scores(protocol, record, places, found)
        self._add_costs(found)
        self._add_objects(found, places)
        self._add_geometry(found, places)
        for name, scaler in self.temperatures.items():
            if isinstance(scaler, Temperature) and name in results["predictors"]:
                results["predictors"][name]["temperature"] = scaler.value
        if self.monitor.decision is not None:
            results["alarms"] = alarm_shares(record)
        found.results = plain(results)
        return found

    def _describe(self, place: int) -> dict[str, Any]:
        split = self.protocol.sets[place]
        marked = place == 0 or (split.task == "pixels" and self.protocol.level != "boxes")
        return {
            "frames": len(split),
            "frames_with_unknowns": self.record.tallies[place].frames_with(1),
            "unknown": split.unknown
            if marked
            else "every detection"
            if self.protocol.level == "boxes"
            else "every picture",
        }

    def _add_costs(self, found: Evaluation) -> None:
        # The first process always has frames.
        stopwatch, sources = distributed.gather((self.stopwatch, self.sources))[0]
        for name, entry in found.scores.items():
            source, predictors = sources.get(name), found.results["predictors"]
            entry["passes"] = self.baselines[source].passes if source else 1
            entry["ms_per_frame"] = stopwatch.of_score(source or name)
            quality = predictors.get(source, predictors.get(MODEL, {}))
            entry |= {key: quality[key] for key in ("miou", "accuracy", "map", "map50") if key in quality}

    def _add_objects(self, found: Evaluation, places: Mapping[str, int]) -> None:
        if self.maps is None:
            return
        found.results["track"] = self.maps.track
        for name, place in places.items():
            entries = {score: entry["sets"][name] for score, entry in found.scores.items()}
            measured = self.maps.measure(place, {score: own["best_f1_threshold"] for score, own in entries.items()})
            for score, own in entries.items():
                own |= measured[score]
        for entry in found.scores.values():
            entry |= mean_of(entry["sets"].values(), ("siou", "ppv", "mean_f1"))

    def _add_geometry(self, found: Evaluation, places: Mapping[str, int]) -> None:
        normal, samples = self.record.normal_rows, self.record.unknown_rows
        if len(normal) < 2 or not isinstance(self.monitor, Monitor):
            return
        unknown = {name: samples[place].evidence for name, place in places.items() if len(samples[place]) > 1}
        found.geometry = geometry(normal, unknown)
        found.results |= {"collapse": collapse(normal), "sweep": sweep(self.monitor, normal, unknown)}
