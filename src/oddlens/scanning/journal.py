"""What a scan has finished, so that it can resume and several processes can share it.

Work is recorded in pieces: a photo, or a short run of a video's frames. Each process appends to its own file.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from oddlens import distributed
from oddlens.data.video import is_video, join_videos
from oddlens.errors import InputError
from oddlens.files import atomic_file, make_output_folder
from oddlens.scanning.sources import Source

FINDINGS = "findings.jsonl"
Row = dict[str, Any]


class Summary(NamedTuple):
    frames: int
    alarms: int
    errors: int


class _Entry(NamedTuple):
    """A journal line without its rows, which stay on disk until they are needed."""

    file: Path
    offset: int
    stamp: str
    failed: bool

    def rows(self) -> list[Row]:
        return json.loads(self.line())["rows"]

    def line(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.readline()


class Journal:
    """`settings` are all that the results depend on. A scan resumes only under the same ones."""

    def __init__(self, out: Path, sources: Sequence[Source], settings: dict[str, Any], overwrite: bool) -> None:
        self.out, self.sources, self.folder = out, sources, out / ".scan"
        if distributed.rank() == 0:
            self._prepare(json.dumps(settings), overwrite)
        distributed.gather(None)
        self.done = {(stem, piece) for stem, pieces in self._entries().items() for piece in pieces}
        distributed.gather(None)

    def clip(self, stem: str, piece: int) -> Path:
        """Where a piece of an annotated video waits to be joined."""
        return self.folder / "clips" / stem / f"{piece}.mp4"

    def record(self, source: Source, piece: int, rows: list[Row]) -> None:
        """Call this last, when the piece's files are whole."""
        line = json.dumps({"stem": source.stem, "piece": piece, "stamp": source.stamp(), "rows": rows})
        with (self.folder / f"process-{distributed.rank()}.jsonl").open("a") as file:
            file.write(line + "\n")

    def finish(self) -> Summary:
        """Join the videos, and write the findings. They appear only now, so a part is never taken for the whole."""
        distributed.gather(None)
        return distributed.gather(self._publish() if distributed.rank() == 0 else Summary(0, 0, 0))[0]

    def _publish(self) -> Summary:
        entries = self._entries()
        frames = alarms = errors = 0
        with atomic_file(self.out / FINDINGS) as scratch, scratch.open("w") as findings:
            for source in self.sources:
                pieces = dict(sorted(entries[source.stem].items()))
                for row in (row for entry in pieces.values() for row in entry.rows()):
                    findings.write(json.dumps(row) + "\n")
                    errors += "error" in row
                    frames += "error" not in row
                    alarms += "error" not in row and bool(row["alarm"])
                if is_video(source.path):
                    self._join(source.stem, pieces)
        return Summary(frames, alarms, errors)

    def _join(self, stem: str, pieces: dict[int, _Entry]) -> None:
        waiting = [
            (self.clip(stem, piece), entry) for piece, entry in pieces.items() if self.clip(stem, piece).exists()
        ]
        clips = [(clip, entry.rows()[0]["seconds"]) for clip, entry in waiting]
        if not clips:
            return
        join_videos(clips, self.out / waiting[0][1].rows()[0]["overlay"])
        # A failed piece is tried again by the next run, which then needs the others. One rename removes them all.
        if not any(entry.failed for entry in pieces.values()):
            shutil.rmtree(self.folder / "joined", ignore_errors=True)
            shutil.rmtree(clips[0][0].parent.rename(self.folder / "joined"))

    def _prepare(self, settings: str, overwrite: bool) -> None:
        record = self.folder / "settings.json"
        if overwrite:
            self._erase()
        elif record.exists() and record.read_text() != settings:
            raise self._refusal("a scan of other inputs, or with another monitor or other options")
        elif not record.exists() and any((self.out / name).exists() for name in (FINDINGS, "overlays", "maps")):
            raise self._refusal("other results")
        make_output_folder(self.out)
        with atomic_file(record) as scratch:
            scratch.write_text(settings)
        kept = self.folder / "earlier.jsonl"
        with atomic_file(kept) as scratch, scratch.open("wb") as file:
            file.writelines(entry.line() for entry in self._still_good())
        for journal in self.folder.glob("process-*.jsonl"):
            journal.unlink()

    def _still_good(self) -> Iterator[_Entry]:
        sources = {source.stem: source for source in self.sources}
        for stem, pieces in self._entries().items():
            broken = any(entry.failed for entry in pieces.values())
            if stem not in sources or {entry.stamp for entry in pieces.values()} != {sources[stem].stamp()}:
                if not broken:
                    raise self._refusal(f"results for {stem}, which has since been changed or removed")
                shutil.rmtree(self.clip(stem, 0).parent, ignore_errors=True)
                continue
            for piece, entry in pieces.items():
                files = set(self._files(entry))
                if self.clip(stem, piece).parent.exists():  # not joined yet
                    files = {self.clip(stem, piece) if file.suffix == ".mp4" else file for file in files}
                elif is_video(sources[stem].path) and not self._whole(pieces):
                    break
                if not entry.failed and all(file.exists() for file in files):
                    yield entry

    def _whole(self, pieces: dict[int, _Entry]) -> bool:
        """A joined video cannot take single pieces again, so it is kept whole or not at all."""
        return all(file.exists() for entry in pieces.values() for file in self._files(entry))

    def _erase(self) -> None:
        """Only what the earlier scan wrote: the folder may hold the user's own files too."""
        (self.out / FINDINGS).unlink(missing_ok=True)
        for pieces in self._entries().values():
            for file in {file for entry in pieces.values() for file in self._files(entry)}:
                if file.resolve().is_relative_to(self.out.resolve()):
                    file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _files(self, entry: _Entry) -> Iterator[Path]:
        return (self.out / row[key] for row in entry.rows() for key in ("overlay", "map") if key in row)

    def _entries(self) -> dict[str, dict[int, _Entry]]:
        entries: dict[str, dict[int, _Entry]] = defaultdict(dict)
        for journal in sorted(self.folder.glob("*.jsonl")):
            offset = 0
            with journal.open("rb") as file:
                for line in file:
                    with suppress(json.JSONDecodeError):  # a kill or a full disk can cut a line short
                        entry = json.loads(line if line.endswith(b"\n") else b"")
                        failed = any("error" in row for row in entry["rows"])
                        entries[entry["stem"]][entry["piece"]] = _Entry(journal, offset, entry["stamp"], failed)
                    offset += len(line)
        return entries

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self.out} already holds {what}: choose another folder, or pass --overwrite.")
