import numpy as np
import pytest
from PIL import Image
from toys import cli, findings, frame, frames, own_unet, python, watching, write_frames


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_frames(tmp_path / "normal", frames(range(20)))
    write_frames(tmp_path, {"odd.png": frame(50, square=(5, 5, 25, 25))})
    watching(own_unet()).save("m.safetensors")
    return tmp_path


def test_fit_calibrate_info_and_scan_on_a_users_own_model(here):
    model = ("--model", "toys:segmenter")
    assert cli("fit", "normal", *model, "--score", "mahalanobis", "--out", "a.safetensors").exit_code == 0
    assert (
        cli("calibrate", "a.safetensors", "normal", *model, "--false-alarms", 0.1, "--out", "b.safetensors").exit_code
        == 0
    )
    assert "0.1 of normal frames, from 20 frames" in cli("info", "b.safetensors").output
    for out in ("runs/scan-odd", "runs/scan-odd-2"):
        assert out in cli("scan", "odd.png", "--monitor", "b.safetensors", *model).output
        assert findings(here / out)[0]["objects"][0]["box"] == [5, 5, 25, 25]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit missing --model toys:segmenter --out new", "No data at"),
        ("fit empty --model toys:segmenter --out new", "No images in"),
        ("fit broken --model toys:segmenter --out new", "bad.png"),
        ("fit masked --model toys:segmenter --encoding smiyc --out new", "give masks at their image's size"),
        ("fit normal --model torch.nn:Identity --out new", "Found no head"),
        ("fit normal --model toys:nothing --out new", "Cannot call toys:nothing"),
        ("fit normal --model weights.pth --out new", "pickle"),
        ("fit normal --model toys:segmenter --score hybird --out new", "did you mean 'hybrid'"),
        ("fit normal --model toys:segmenter --device cuda:99 --out new", "not available"),
        ("fit normal --model toys:segmenter --out m.safetensors", "--overwrite"),
        ("calibrate m.safetensors normal --false-alarms 0.01 --out new", "at least 99"),
        ("calibrate m.safetensors normal --out m.safetensors", "--overwrite"),
        ("scan missing --out new", "No file or folder"),
        ("scan empty --out new", "No images in"),
        ("scan normal --monitor raod --out new", "No monitor at raod"),
        ("scan normal --monitor m.safetensors --region road --out new", "no class named 'road'"),
        ("scan odd.png --monitor m.safetensors --consecutive 2 --out new", "lower --consecutive"),
        ("export m.safetensors --out new", "new.onnx"),
        ("info odd.png", "not an oddlens monitor"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(here, command, cause):
    (here / "empty").mkdir()
    (write_frames(here / "broken", frames(range(2))) / "bad.png").write_bytes(b"?")
    write_frames(here / "masked", {"images/a.png": frame(), "labels/a.png": np.zeros((4, 4), np.uint8)})
    before = {path: path.stat().st_mtime_ns for path in here.rglob("*")}
    result = cli(*command.split())
    assert result.exit_code == 1 and cause in result.stderr and len(result.stderr.splitlines()) == 1
    assert {path: path.stat().st_mtime_ns for path in here.rglob("*")} == before


def test_a_scan_with_a_broken_file_finishes_and_fails(here):
    (here / "normal/3.png").write_bytes(b"?")
    Image.new("L", (8, 8), 255).save("region.png")
    result = cli("scan", "normal", "--monitor", "m.safetensors", "--region", "region.png", "--out", "out")
    assert result.exit_code == 1 and "3.png" in result.stderr and len(findings(here / "out")) == 20


def test_help_does_not_import_torch():
    code = "import sys, oddlens.cli as c; c.app(['--help'], standalone_mode=False); print('torch' in sys.modules)"
    assert python("-c", code).splitlines()[-1] == "False"
