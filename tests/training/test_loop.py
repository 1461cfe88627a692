import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from oddlens.errors import InputError, ModelError
from oddlens.training import loop, train
from oddlens.training.schema import Optimizer

STATEFUL = {"semantic_hinge": {"weight": 0.1}, "cluster_focal": {}, "ii": {}, "virtual_outliers": {"candidates": 128}}
LAYERED = STATEFUL | {"semantic_hinge": {"weight": 0.1, "layers": 3}}
STALLING = """
import json, sys
from oddlens.training import loop, train
rate = loop.learning_rate
def stalling(settings, step, *rest):
    if step == 5:
        print("stalled", flush=True)
        sys.stdin.read()
    return rate(settings, step, *rest)
loop.learning_rate = stalling
train(sys.argv[1], changes=json.loads(sys.argv[2]))
"""
SEVERAL = """
import json, sys
from oddlens.training import train
for recipe, changes in json.loads(sys.argv[1]):
    train(recipe, changes=changes)
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


def interrupt(monkeypatch, recipe, changes, at):
    rate = loop.learning_rate

    def interrupting(settings, step, *rest):
        if step == at:
            raise KeyboardInterrupt
        return rate(settings, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "learning_rate", interrupting)
        train(recipe, changes=changes)


def test_a_killed_run_resumes_to_the_same_bits(toys, tmp_path, monkeypatch):
    changes = {"steps": 8, "save_every": 2, "losses": LAYERED, "out": str(tmp_path / "killed")}
    command = [sys.executable, "-c", STALLING, toys / "wrn.toml", json.dumps(changes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "stalled\n"
        child.kill()
    assert [path.name for path in (tmp_path / "killed").iterdir()] == ["resume.safetensors"]

    whole = train(toys / "wrn.toml", changes=changes | {"out": tmp_path / "whole"})
    steps, rate = [], loop.learning_rate
    monkeypatch.setattr(loop, "learning_rate", lambda *arguments: steps.append(arguments[1]) or rate(*arguments))
    assert train(toys / "wrn.toml", changes=changes) == whole
    assert steps == [4, 5, 6, 7]
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["unet", "patches", "detector"])
def test_every_task_resumes_exactly(toys, tmp_path, monkeypatch, name):
    changes = {"save_every": 2, "losses": {} if name == "detector" else STATEFUL, "optimizer": {"kind": "sgd"}}
    interrupt(monkeypatch, toys / f"{name}.toml", changes | {"out": tmp_path / "cut"}, at=3)
    for out in ("cut", "whole"):
        train(toys / f"{name}.toml", changes=changes | {"out": tmp_path / out})
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_two_processes_train_as_one_does_on_the_joint_batch(toys, tmp_path):
    # Every batch size is odd, so the shares are uneven. SGD, as Adam would magnify rounding in tiny gradients.
    shared = {"steps": 3, "optimizer": {"kind": "sgd"}}
    tuning = {"head_only": True, "start": str(tmp_path / "one/detector/model.safetensors"), "losses": STATEFUL}
    runs = {
        "unet": ("unet", {"losses": STATEFUL}),
        "wrn": ("wrn", {"losses": LAYERED}),
        "patches": ("patches", {"losses": STATEFUL}),
        "pooled": ("pooled", {}),  # one batch for the backbone, so one process has none
        "detector": ("detector", {}),
        "head": ("detector", tuning),
    }
    one, two = (
        [
            (str(toys / f"{recipe}.toml"), shared | changes | {"out": str(tmp_path / count / name)})
            for name, (recipe, changes) in runs.items()
        ]
        for count in ("one", "two")
    )
    for recipe, changes in one:
        train(recipe, changes=changes)
    (tmp_path / "several.py").write_text(SEVERAL)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", tmp_path / "several.py", json.dumps(two)]
    subprocess.run(command, check=True, timeout=600)
    for name in runs:
        alone, together = tmp_path / "one" / name, tmp_path / "two" / name
        torch.testing.assert_close(weights(together), weights(alone), rtol=1e-4, atol=1e-5)
        first, second = (json.loads((out / "metrics.json").read_text()) | {"recipe": 0} for out in (alone, together))
        assert second == pytest.approx(first, rel=1e-3)


def test_a_finished_run_is_replaced_only_when_asked(toys, tmp_path):
    train(toys / "wrn.toml", changes={"out": tmp_path})
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="--overwrite"):
        train(toys / "wrn.toml", changes={"out": tmp_path, "seed": 1})
    assert (tmp_path / "model.safetensors").read_bytes() == before
    train(toys / "wrn.toml", True, changes={"out": tmp_path, "seed": 1})
    assert (tmp_path / "model.safetensors").read_bytes() != before


def test_another_recipe_does_not_take_over_an_unfinished_run(toys, tmp_path, monkeypatch):
    changes = {"out": tmp_path, "save_every": 1}
    interrupt(monkeypatch, toys / "wrn.toml", changes, at=2)
    with pytest.raises(InputError, match="unfinished run with another `batch_size`"):
        train(toys / "wrn.toml", changes=changes | {"batch_size": 4})


def test_a_full_disk_leaves_the_last_checkpoint_whole(toys, tmp_path, monkeypatch):
    changes = {"out": tmp_path, "save_every": 1}
    interrupt(monkeypatch, toys / "wrn.toml", changes, at=2)
    before, write = (tmp_path / "resume.safetensors").read_bytes(), Path.write_bytes

    def fill_up(path, content):
        write(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        train(toys / "wrn.toml", changes=changes)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"resume.safetensors": before}


def test_a_diverged_run_saves_no_model(toys, tmp_path):
    with pytest.raises(ModelError, match=r"lower optimizer\.learning_rate"):
        train(toys / "wrn.toml", changes={"out": tmp_path, "optimizer": {"kind": "sgd", "learning_rate": 1e30}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("decay_every", [None, 4])
def test_learning_rates_equal_torch_schedulers(decay_every):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.02)
    schedulers = torch.optim.lr_scheduler
    oracle = schedulers.StepLR(optimizer, 12) if decay_every else schedulers.CosineAnnealingLR(optimizer, 30)
    for step in range(30):
        ours = loop.learning_rate(Optimizer(learning_rate=0.02, decay_every=decay_every), step, 30, 3)
        assert ours == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()
