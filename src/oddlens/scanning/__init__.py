"""`scan`: images, folders and video to findings, overlays and maps."""

import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path

from oddlens import distributed
from oddlens.data.prefetch import hand_over, prefetch
from oddlens.data.video import is_video
from oddlens.errors import InputError
from oddlens.files import make_output_folder
from oddlens.objects import road_classes
from oddlens.progress import say, track
from oddlens.scanning.frames import frames_to_scan
from oddlens.scanning.journal import FINDINGS, Journal, Summary
from oddlens.scanning.outputs import write_piece
from oddlens.scanning.overlay import Scale
from oddlens.scanning.sources import Source, find_sources
from oddlens.scanning.verdicts import Verdict, judge
from oddlens.watcher import Watcher

__all__ = ["FINDINGS", "Summary", "scan"]
PathLike = str | os.PathLike[str]


def scan(
    monitor: Watcher,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    maps: bool = False,
    overlays: bool = True,
    on_road: bool = False,
    consecutive: int = 1,
    overwrite: bool = False,
) -> Summary:
    """Decoding, inference and writing overlap. The same call again resumes, and takes in any new files.

    A file that cannot be read is recorded as an error that raises the alarm, and counted in the summary.
    """
    paths = [Path(path) for path in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    out, sources = Path(out), find_sources(paths)
    _refuse_misfits(monitor, sources, maps, on_road, consecutive)
    settings = {
        "inputs": [str(path.resolve()) for path in paths],
        "options": [maps, overlays, on_road, consecutive],
        # Any other fit has other statistics.
        "monitor": [type(monitor).__name__, monitor.normal_range, repr(monitor.decision)],
        "region": None if monitor.region is None else zlib.crc32(monitor.region.cpu().numpy().tobytes()),
    }
    journal = Journal(out, sources, settings, overwrite)
    if overlays and distributed.rank() == 0:
        make_output_folder(out / "overlays")
    distributed.gather(None)
    frames = prefetch(frames_to_scan(sources, journal.done, consecutive))
    verdicts = judge(monitor, frames, on_road, consecutive)
    photos_only = not any(is_video(source.path) for source in sources)
    total = (len(sources) - len(journal.done)) // distributed.world_size() if photos_only else None

    def write(judged: Iterator[Verdict]) -> None:
        for _, piece in groupby(judged, lambda each: (each.frame.source, each.frame.piece)):
            write_piece(piece, journal, Scale.of(monitor) if overlays else None, maps)

    with closing(verdicts):
        hand_over(_announced(verdicts, total), write)
    return journal.finish()


def _announced(verdicts: Iterable[Verdict], total: int | None) -> Iterator[Verdict]:
    for verdict in track(verdicts, "Scanning", total):
        if verdict.frame.error is not None:
            say(verdict.frame.error)
        yield verdict


def _refuse_misfits(monitor: Watcher, sources: Sequence[Source], maps: bool, on_road: bool, consecutive: int) -> None:
    if monitor.task != "pixels" and (maps or on_road):
        raise InputError(f"This monitor scores {monitor.task}, not pixels: leave out --maps and --region road.")
    if monitor.decision is None and (on_road or consecutive > 1):
        raise InputError("--region road and --consecutive choose among objects: calibrate the monitor first.")
    if on_road:
        road_classes(monitor.class_names)
    if consecutive < 1:
        raise InputError(f"Objects cannot be required in {consecutive} frames: give 1 or more.")
    for folder, photos in Counter(source.path.parent for source in sources if not is_video(source.path)).items():
        if photos < consecutive:
            raise InputError(f"With only {photos} photos from {folder}, nothing could be found: lower --consecutive.")
