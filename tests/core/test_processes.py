"""Several processes under torchrun give what one process gives."""

import json

import numpy as np
import pytest
import torch
from toys import cli, findings, frame, frames, own_unet, python, write_clip, write_frames

import oddlens
from oddlens.data.video import read_video
from oddlens.models import Checkpoint, save_checkpoint

COMMANDS = [
    "fit two --model model.safetensors --score hybrid --out {}/a.safetensors",  # the third process gets nothing
    "calibrate {}/a.safetensors normal --out {}/b.safetensors",
    "calibrate {}/a.safetensors two --per pixel --out {}/c.safetensors",
    "scan normal clip.mp4 --monitor {}/b.safetensors --consecutive 2 --maps --out {}/scan",
]
# One launch runs every command, as starting the processes takes most of the time.
WORKER = """
import contextlib, json, sys, torch
from oddlens import Evidence, Sample, distributed
from oddlens.cli import app

with distributed.joined():
    distributed.joined = contextlib.nullcontext
    for command in sys.argv[1:]:
        assert not app(command.split(), standalone_mode=False)
        distributed.gather(None)
    rows = [range(10), range(10, 1000), range(0)][distributed.rank()]
    sample, values = Sample(100), torch.tensor(rows).float()[:, None]
    sample.add(Evidence(values, values), rows)
    sample.merge_processes()
    with open(f"rows{distributed.rank()}.json", "w") as file:
        json.dump(sample.evidence.features.flatten().tolist(), file)
"""


def test_three_processes_with_uneven_and_empty_shards_equal_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "two", frames(range(2)))
    write_frames(tmp_path / "normal", frames(range(10, 30)))
    write_clip(tmp_path / "clip.mp4", [frame(n, square=(9, 9, 30, 30) if 29 < n < 35 else None) for n in range(70)])
    save_checkpoint("model.safetensors", Checkpoint(own_unet(), oddlens.Preprocess()))
    (tmp_path / "worker.py").write_text(WORKER)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 3]
    python(*launch, "worker.py", *(command.replace("{}", "three") for command in COMMANDS), timeout=240)
    for command in COMMANDS:
        assert cli(*command.replace("{}", "one").split()).exit_code == 0

    for name in "bc":
        one, three = (oddlens.load(f"{run}/{name}.safetensors") for run in ("one", "three"))
        np.testing.assert_allclose(three(frame(99)).score, one(frame(99)).score, atol=1e-3)
        ours, theirs = (each.decision.model_dump(exclude={"per"}) for each in (three, one))
        assert ours == pytest.approx(theirs, rel=1e-3)
    rows = [[(row["map"], row["alarm"]) for row in findings(tmp_path / run / "scan")] for run in ("one", "three")]
    assert rows[0] == rows[1] and len(rows[0]) == 90
    assert len(list(read_video(tmp_path / "three/scan/overlays/clip.mp4"))) == 70

    values = torch.arange(1000.0)[:, None]
    whole = oddlens.Sample(100)
    whole.add(oddlens.Evidence(values, values), range(1000))
    for rank in range(3):
        assert json.loads((tmp_path / f"rows{rank}.json").read_text()) == whole.evidence.features.flatten().tolist()
