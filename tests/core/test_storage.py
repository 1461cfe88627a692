import errno
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toys import frame, frames, own_unet, segmenter, watching

import oddlens
from oddlens.errors import InputError, ModelError

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def saved(tmp_path):
    watching(own_unet()).save(tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["oddlens"])
    change(header)
    save_file({name: value.clone() for name, value in load_file(path).items()}, path, {"oddlens": json.dumps(header)})


def test_a_monitor_of_format_1_always_loads():
    monitor = oddlens.load(FIXTURES / "monitor-format-1.safetensors")
    expected = json.loads((FIXTURES / "monitor-format-1.json").read_text())
    result = monitor((np.arange(24 * 32 * 3).reshape(24, 32, 3) * 7 % 251).astype(np.uint8))
    assert monitor.class_names == ("road", "verge", "sky") and monitor.region.tolist() == [[False, True]]
    assert monitor.decision.threshold == expected["threshold"]
    assert list(result.scores) == list(expected["scores"])
    for name, values in expected["scores"].items():
        np.testing.assert_allclose(result.scores[name][0, ::12, ::16].flatten(), values, rtol=1e-3, atol=1e-3)


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(st.lists(st.text(), min_size=3, max_size=3), st.floats(0, 1), st.integers(1, 2), st.booleans())
def test_everything_survives_a_round_trip(tmp_path_factory, names, alpha, rank, with_region):
    monitor = oddlens.Monitor(segmenter(), oddlens.scores.hybrid(alpha, rank=rank), class_names=names)
    if with_region:
        monitor.watch_region([[1, 0]])
    monitor.fit(frames([0], (16, 16))).calibrate(frames(range(3), (16, 16)), 0.3)
    path = tmp_path_factory.mktemp("trip") / "m.safetensors"
    monitor.save(path)
    loaded = oddlens.load(path, segmenter())
    assert (loaded.class_names, loaded.decision) == (tuple(names), monitor.decision)
    assert loaded(frame()).watched.equal(monitor(frame()).watched)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file_is_refused(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut short"):
        oddlens.load(saved)


def test_foreign_files_are_refused_and_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    (tmp_path / "a.safetensors").write_bytes(pickle.dumps(Marker()))
    torch.save({"model": Marker()}, tmp_path / "b.pt")
    save_file({"weight": torch.ones(1)}, tmp_path / "c.safetensors")
    (tmp_path / "d.onnx").write_bytes(b"no graph")
    (tmp_path / "e.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    for path in sorted(tmp_path.iterdir()):
        with pytest.raises(InputError, match="not an oddlens"):
            oddlens.load(path)
    assert not (tmp_path / "unpickled").exists()


def test_a_newer_format_asks_for_an_upgrade(saved):
    rewrite(saved, lambda header: header.update(format=2, novelty=True))
    with pytest.raises(InputError, match="upgrade oddlens"):
        oddlens.load(saved)


@pytest.mark.parametrize("named", [{"config": None, "spec": "planted:make"}, {"config": {"kind": "planted.Model"}}])
def test_code_that_a_file_names_is_never_imported(saved, monkeypatch, named):
    (saved.parent / "planted.py").write_text("def make(): ...")
    monkeypatch.syspath_prepend(saved.parent)
    rewrite(saved, lambda header: header["model"].update(named))
    with pytest.raises(oddlens.OddlensError):
        oddlens.load(saved)
    assert "planted" not in sys.modules


def test_a_users_own_model_must_be_given_again(tmp_path):
    watching().save(tmp_path / "m.safetensors")
    with pytest.raises(ModelError, match="--model"):
        oddlens.load(tmp_path / "m.safetensors")
    assert oddlens.load(tmp_path / "m.safetensors", "toys:segmenter")(frame()).score.equal(watching()(frame()).score)


def test_a_full_disk_leaves_the_earlier_file_whole(saved, monkeypatch):
    before, write = saved.read_bytes(), Path.write_bytes

    def fill(path, data):
        write(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    with pytest.raises(OSError, match="No space"):
        watching(own_unet(), "energy").save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
