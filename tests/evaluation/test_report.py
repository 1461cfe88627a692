import csv
import errno
import json
import re
import subprocess
import sys
from dataclasses import replace

import evaluation_shards
import pytest
from evaluation_toys import fitted, scenes, segmenter, write_scenes
from typer.testing import CliRunner

from oddlens import Monitor
from oddlens.cli import app
from oddlens.evaluation import evaluate
from oddlens.report import page, write_report

NAME = "=<b>$\\frac$ 街"


def test_names_stay_text_and_the_page_needs_no_other_file(tmp_path):
    data = replace(scenes(3, name=NAME), class_names=(NAME, "_b", "c"))
    data = replace(data, entries=[replace(entry, name=f"{NAME}\udcff{entry.name}") for entry in data.entries])
    monitor = Monitor(segmenter(), {NAME: "hybrid", "_msp": "msp"}).fit(data)
    found = evaluate(monitor, data)
    text = write_report(found, tmp_path).read_text(encoding="utf-8")
    assert "=<b>" not in text and "=&lt;b&gt;$\\frac$ 街" in text
    assert re.findall(r'(?:src|href)="(\w+):', text) == ["data"] * 10
    assert len(list(tmp_path.glob("figures/*.png"))) == 10
    assert json.loads((tmp_path / "results.json").read_text()) == found.results
    with (tmp_path / "tables/scores.csv").open(encoding="utf-8-sig") as file:
        first, _ = csv.DictReader(file)
    assert first["score"] == f"'{NAME}"
    assert float(first["ap_low"]) == found.scores[NAME]["intervals"]["ap"][0]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_FIGURES", {})  # drawing takes seconds
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "data", scenes(3))
    fitted().save(tmp_path / "m.safetensors")
    fixed = ["evaluate", "data", "--monitor", "m.safetensors", "--model", "evaluation_toys:segmenter", "--out", "out"]
    return lambda *more: CliRunner().invoke(app, [*fixed, *more])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_overwrites_only_when_asked(command, tmp_path):
    assert "| hybrid" in command().stdout
    before = contents(tmp_path)
    refusal = command("--odin")
    assert refusal.exit_code == 1 and "--overwrite" in refusal.stderr and contents(tmp_path) == before
    more = "--score knn --fit data --hold-out blue --member evaluation_toys:segmenter --mc-dropout 2 --odin"
    assert command("--overwrite", "--score", "energy", "--odin").exit_code == 0
    assert list(json.loads((tmp_path / "out/results.json").read_text())["scores"]) == ["energy", "odin"]
    assert command("--overwrite", *more.split()).exit_code == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [entry["passes"] for entry in results["scores"].values()] == [1, 2, 2, 2, 2, 3]
    assert "held out: blue" in results["sets"]["data"]["unknown"]


def test_a_broken_picture_stops_the_command_before_anything_is_written(command, tmp_path):
    (tmp_path / "data/images/2.png").write_bytes(b"broken")
    outcome = command()
    assert outcome.exit_code == 1 and "2.png" in outcome.stderr and outcome.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_full_disk_leaves_the_earlier_results_whole(command, tmp_path, monkeypatch):
    command()
    before = contents(tmp_path)

    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(page, "_FIGURES", {"roc": fill})
    outcome = command("--overwrite", "--score", "energy")
    assert outcome.exit_code == 1 and "No space" in outcome.stderr and contents(tmp_path) == before


KILLED_WHILE_WRITING = """
import os, signal
from oddlens.evaluation import Evaluation
from oddlens.report import page
page.tables = lambda _: os.kill(os.getpid(), signal.SIGKILL)
page.write_report(Evaluation({}), "out", title="new", overwrite=True)
"""


def test_a_kill_leaves_the_earlier_results_whole(command, tmp_path):
    command()
    before = contents(tmp_path / "out")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING], check=False).returncode == -9
    assert contents(tmp_path / "out") == before


def test_two_processes_give_the_results_of_one(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *meeting, evaluation_shards.__file__, tmp_path], check=True, timeout=300)
    expected = evaluation_shards.results()
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx(expected, abs=1e-4)
