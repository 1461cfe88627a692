"""SegmentMeIfYouCan (Chan, Lis et al., 2021): its object metrics, and its submission files."""

import os
import re
from collections.abc import Mapping
from functools import reduce
from operator import add
from pathlib import Path

import numpy as np
from torch import Tensor

from oddlens import distributed
from oddlens.data.images import list_images
from oddlens.errors import InputError, import_extra, unknown_name
from oddlens.files import atomic_folder, refuse_existing
from oddlens.metrics.objects import TRACKS, ObjectMatches, match_objects
from oddlens.progress import track as progress
from oddlens.watcher import Watcher

_SUBMITTED_SETS = {"anomaly": "AnomalyTrack-all", "obstacle": "ObstacleTrack-all"}


def _require_track(track: str | None) -> str:
    if track not in TRACKS:
        raise unknown_name("track", str(track), TRACKS)
    return track


class SavedMaps:
    """Objects are cut at the best pixel F1, which is known only at the end. So the maps wait on disk, in `folder`."""

    def __init__(self, folder: Path, track: str) -> None:
        self.folder, self.track = folder, _require_track(track)
        self._frames: list[tuple[int, int]] = []
        self._names: list[str] = []

    def add(self, place: int, number: int, scores: Mapping[str, Tensor], labels: np.ndarray) -> None:
        self._frames.append((place, number))
        self._names = list(scores)
        np.savez(self.folder / f"{number}.npz", *(score.cpu().numpy() for score in scores.values()), labels=labels)

    def measure(self, place: int, thresholds: Mapping[str, float]) -> dict[str, dict[str, float]]:
        """Over the frames that every process saved of one set."""
        matches = dict.fromkeys(thresholds, ObjectMatches())
        for number in progress([number for own, number in self._frames if own == place], "Matching objects"):
            with np.load(self.folder / f"{number}.npz") as saved:
                labels = saved["labels"]
                for column, name in enumerate(self._names):
                    matches[name] += match_objects(saved[f"arr_{column}"] >= thresholds[name], labels, self.track)
        parts = distributed.gather(matches)
        return {name: reduce(add, (part[name] for part in parts)).summary() for name in thresholds}


def write_submission(
    monitor: Watcher,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    method: str,
    track: str | None,
    *,
    overwrite: bool = False,
) -> Path:
    """Scores all photos, labelled or not, into `out/anomaly_p/<method>/<set>/<frame>.hdf5`."""
    if track is None or monitor.task != "pixels" or distributed.world_size() > 1:
        raise InputError("A submission needs a segmenter's monitor, one process, and --track anomaly or obstacle.")
    if not re.fullmatch(r"\w[\w.+-]*", method):
        raise InputError(f"The method's name {method!r} becomes a folder's: use letters, digits, '.', '+' and '-'.")
    h5py = import_extra("h5py", "smiyc")
    photos = list_images(Path(data) / "images" if (Path(data) / "images").is_dir() else Path(data))
    if len({photo.stem for photo in photos}) < len(photos):
        raise InputError(f"Two photos in {data} differ only in folder or extension: give the track's images/ alone.")
    folder = Path(out) / "anomaly_p" / method / _SUBMITTED_SETS[_require_track(track)]
    refuse_existing(folder, overwrite)
    most = float(np.finfo(np.float16).max)
    with atomic_folder(folder) as scratch:
        for photo in progress(photos, "Scoring"):
            value = monitor(photo).score[0].clamp(-most, most).half().cpu().numpy()
            with h5py.File(scratch / f"{photo.stem}.hdf5", "w") as file:
                file.create_dataset("value", data=value, compression="gzip", compression_opts=1)
    return folder
