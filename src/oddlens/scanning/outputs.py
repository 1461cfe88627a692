"""Writing a piece's overlays and maps."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from oddlens.data.video import write_video
from oddlens.files import atomic_file
from oddlens.scanning.journal import Journal, Row
from oddlens.scanning.overlay import Scale, draw_overlay
from oddlens.scanning.verdicts import Verdict


def write_piece(verdicts: Iterable[Verdict], journal: Journal, scale: Scale | None, maps: bool) -> None:
    """Overlays are drawn if there is a `scale`. Each row names its own files."""
    rows: list[Row] = []
    with ExitStack() as open_clip:
        clip = None
        for verdict in verdicts:
            frame, row = verdict.frame, verdict.row()
            stem = frame.source.stem
            rows.append(row)
            if maps and verdict.score is not None:
                row["map"] = f"maps/{stem}.npy" if frame.seconds is None else f"maps/{stem}/{row['frame']:06}.npy"
                _save_map(verdict.score, journal.out / row["map"])
            if scale is None or frame.pixels is None:
                continue
            overlay = draw_overlay(verdict, scale)
            row["overlay"] = f"overlays/{stem}.{'jpg' if frame.seconds is None else 'mp4'}"
            if frame.seconds is None:
                with atomic_file(journal.out / row["overlay"]) as scratch:
                    overlay.save(scratch, quality=88)
            else:
                clip = clip or open_clip.enter_context(write_video(journal.clip(stem, frame.piece)))
                clip.write(np.asarray(overlay), row["seconds"] - rows[0]["seconds"])
    journal.record(frame.source, frame.piece, rows)


def _save_map(score: np.ndarray, path: Path) -> None:
    with atomic_file(path) as scratch:
        np.save(scratch, score)
