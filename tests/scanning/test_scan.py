import errno
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_zoo import faster_rcnn
from PIL import Image
from toys import classifier, findings, frame, frames, own_unet, segmenter, watching, write_clip, write_frames

import oddlens
from oddlens.data.video import read_video
from oddlens.errors import InputError

SQUARE = (20, 10, 36, 26)


@pytest.fixture
def monitor():
    return watching()


def counted(monitor):
    """The list grows by one for each frame that the model sees."""
    seen = []
    monitor.model.register_forward_pre_hook(lambda _, given: seen.extend(given[0]))
    return seen


def test_a_folder_gives_findings_overlays_and_maps(tmp_path, monitor):
    pictures = {"a.png": frame(1), "sub [é]/a.png": frame(2, (200, 400), SQUARE)}
    summary = oddlens.scan(monitor, write_frames(tmp_path / "in", pictures), tmp_path / "out", maps=True)
    quiet, odd = findings(tmp_path / "out")
    assert summary == (2, 1, 0)
    assert (quiet["source"], quiet["alarm"], quiet["objects"]) == (str(tmp_path / "in/a.png"), False, [])
    assert odd["alarm"] is True and [(each["box"], each["area"]) for each in odd["objects"]] == [(list(SQUARE), 256)]
    saved = np.load(tmp_path / "out/maps/sub [é]/a.npy")
    assert saved.dtype == np.float32
    np.testing.assert_array_equal(saved, monitor(pictures["sub [é]/a.png"]).score[0])
    change = np.abs(np.array(Image.open(tmp_path / "out" / odd["overlay"]), int) - pictures["sub [é]/a.png"])
    assert change[18:24, 24:32].mean() > 50 > 15 > change[80:120, 100:200].mean()


def test_equal_names_never_share_an_output(tmp_path, monitor):
    names = ["x/in/a.png", "x/in/a.jpg", "x/in/a.jpg.png", "x/in/clip/000000.png", "y/in/a.png", "y/a.png", "z/A.png"]
    write_frames(tmp_path, {name: frame(number) for number, name in enumerate(names)})
    write_clip(tmp_path / "x/in/clip.mp4", frames([0]))
    oddlens.scan(
        monitor, [tmp_path / name for name in ("x/in", "y/in", "y/a.png", "z/A.png")], tmp_path / "o", maps=True
    )
    for kind in ("map", "overlay"):
        paths = [row[kind] for row in findings(tmp_path / "o")]
        assert len({path.lower() for path in paths}) == 8 and all((tmp_path / "o" / path).is_file() for path in paths)


def test_a_broken_file_is_an_alarm_and_is_tried_again(tmp_path, monitor):
    folder, out = write_frames(tmp_path / "in", frames(range(3))), tmp_path / "in/results"
    (folder / "1.png").write_bytes(b"broken")
    assert oddlens.scan(monitor, folder, out) == (2, 0, 1)
    assert [(row["alarm"], "1.png" in row.get("error", "")) for row in findings(out)] == [(0, 0), (1, 1), (0, 0)]
    write_frames(folder, {"1.png": frame(1), "3.png": frame(3)})
    seen = counted(monitor)
    assert oddlens.scan(monitor, folder, out) == (4, 0, 0)
    assert len(seen) == 2


def test_nan_in_one_frame_spares_the_rest_of_its_batch(tmp_path, monitor):
    monitor.model[0].register_forward_hook(lambda _, given, made: made.where(given[0][:, :1] < 2, torch.nan))
    folder = write_frames(tmp_path / "in", [frame(0), frame(1, square=SQUARE), frame(2)])
    assert oddlens.scan(monitor, folder, tmp_path / "out") == (2, 0, 1)
    assert [row["alarm"] for row in findings(tmp_path / "out")] == [False, True, False]


def test_other_results_are_replaced_only_when_asked_and_the_users_files_never(tmp_path, monitor):
    first, second = (write_frames(tmp_path / name, {f"{name}.png": frame()}) for name in ("first", "second"))
    out = tmp_path / "out"
    oddlens.scan(monitor, first, out)
    (out / "overlays/mine.txt").touch()
    before = findings(out)
    for other, inputs in [(monitor, second), (watching(score="knn"), first)]:
        with pytest.raises(InputError, match="--overwrite"):
            oddlens.scan(other, inputs, out)
    write_frames(first, {"first.png": frame(5, square=SQUARE)})
    with pytest.raises(InputError, match="changed or removed"):
        oddlens.scan(monitor, first, out)
    assert findings(out) == before
    oddlens.scan(monitor, second, out, overwrite=True)
    assert sorted(path.name for path in out.glob("overlays/[!.]*")) == ["mine.txt", "second.jpg"]


def test_a_video_keeps_its_times_in_the_findings_and_the_overlay(tmp_path, monitor):
    times = np.cumsum([0, *np.random.default_rng(0).integers(20, 200, 69)]).tolist()
    pictures = [frame(number, square=SQUARE if number in (3, 40) else None) for number in range(70)]
    clip = write_clip(tmp_path / "clip.mp4", pictures, times)
    oddlens.scan(monitor, clip, tmp_path / "out")
    rows, drawn = findings(tmp_path / "out"), list(read_video(tmp_path / "out/overlays/clip.mp4"))
    assert [row["frame"] for row in rows if row["alarm"]] == [3, 40]
    assert [round(1000 * row["seconds"]) for row in rows] == [round(1000 * each.seconds) for each in drawn] == times
    banners = [each.pixels()[1, 1].astype(int) for each in drawn]
    assert [number for number, (red, green, _) in enumerate(banners) if red > green] == [3, 40]
    seen = counted(monitor)
    assert oddlens.scan(monitor, clip, tmp_path / "out") == (70, 2, 0) and not seen


def test_a_cut_off_video_is_scanned_as_far_as_it_goes(tmp_path, monitor):
    clip = write_clip(tmp_path / "clip.mkv", frames(range(60)))
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 3 // 4])
    for _ in range(2):
        summary = oddlens.scan(monitor, clip, tmp_path / "out")
        assert (
            summary.errors == 1 and 32 < summary.frames < 60 and "ends early" in findings(tmp_path / "out")[-1]["error"]
        )
        assert len(list(read_video(tmp_path / "out/overlays/clip.mp4"))) == summary.frames


@pytest.mark.parametrize("as_video", [False, True])
def test_consecutive_frames_are_counted_across_an_interruption(tmp_path, monitor, monkeypatch, as_video):
    squares = {2: (0, 0, 6, 6), 3: (50, 40, 56, 46), 4: (0, 0, 6, 6)}
    squares |= {number: (2 * number - 50, 10, 2 * number - 42, 18) for number in range(30, 35)}
    pictures = [frame(number, square=squares.get(number)) for number in range(40)]
    pictures[10] = pictures[10] * 0
    source = write_clip(tmp_path / "a.mp4", pictures) if as_video else write_frames(tmp_path / "in", pictures)
    saves, save = iter(range(99)), np.save

    def fill(*arguments):
        if next(saves) == 32:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments)

    monkeypatch.setattr(np, "save", fill)
    with pytest.raises(OSError, match="No space"):
        oddlens.scan(monitor, source, tmp_path / "out", maps=True, consecutive=3)
    assert not (tmp_path / "out/findings.jsonl").exists()
    seen = counted(monitor)
    oddlens.scan(monitor, source, tmp_path / "out", maps=True, consecutive=3)
    assert [number for number, row in enumerate(findings(tmp_path / "out")) if row["alarm"]] == [10, 32, 33, 34]
    assert len(seen) == 8 + 2


def test_a_killed_scan_resumes_without_redoing_frames(tmp_path):
    watching(own_unet()).save(tmp_path / "m.safetensors")
    folder, out = write_frames(tmp_path / "in", frames(range(150), (64, 96))), tmp_path / "out"
    command = [sys.executable, "-m", "oddlens", "scan", folder, "--monitor", tmp_path / "m.safetensors", "--out", out]
    with subprocess.Popen(command) as child:
        while child.poll() is None and not (out / "overlays/10.jpg").exists():
            time.sleep(0.005)
        child.kill()
    assert not (out / "findings.jsonl").exists()
    monitor = oddlens.load(tmp_path / "m.safetensors")
    seen = counted(monitor)
    oddlens.scan(monitor, folder, out)
    assert len(seen) <= 140
    oddlens.scan(monitor, folder, tmp_path / "whole")
    for resumed, whole in zip(findings(out), findings(tmp_path / "whole"), strict=True):
        assert resumed == whole | {"peak": pytest.approx(whole["peak"], rel=1e-3)}


def test_only_objects_on_or_touching_the_road_are_kept():
    monitor = watching(class_names=["verge", "road", "sky"])
    picture = frame(0, (100, 100), square=(10, 10, 20, 20))
    picture[40:50, 60:70] = (255, 0, 255)
    classes = torch.zeros(1, 100, 100, dtype=torch.long)
    classes[:, 51:] = 1
    result = replace(monitor(picture), prediction=classes)
    assert len(monitor.objects(result)[0]) == 2
    assert [found.box for found in monitor.objects(result, on_road=True)[0]] == [(60, 40, 70, 50)]


def test_classifiers_and_detectors_report_their_own_answers(tmp_path):
    folder = write_frames(tmp_path / "in", [frame(50), frame(51, square=(0, 0, 40, 40))])
    monitor = oddlens.Monitor(classifier(), class_names="abc").fit(frames(range(20))).calibrate(frames(range(20, 40)))
    oddlens.scan(monitor, folder, tmp_path / "images")
    assert findings(tmp_path / "images")[1]["alarm"]
    assert findings(tmp_path / "images")[0]["class"] == "abc"[monitor(frame(50)).prediction]
    monitor = watching(faster_rcnn())
    oddlens.scan(monitor, folder, tmp_path / "boxes")
    row = findings(tmp_path / "boxes")[1]
    assert [box["score"] for box in row["boxes"]] == pytest.approx(
        monitor(folder / "1.png").score[0].tolist(), rel=1e-3
    )
    assert row["alarm"] and all(found["box"] in [box["box"] for box in row["boxes"]] for found in row["objects"])
    with pytest.raises(InputError, match="--maps"):
        oddlens.scan(monitor, folder, tmp_path / "maps", maps=True)


def test_an_uncalibrated_monitor_never_says_all_clear(tmp_path):
    monitor = oddlens.Monitor(segmenter()).fit(frames(range(2)))
    oddlens.scan(monitor, write_frames(tmp_path / "in", [frame()]), tmp_path / "out")
    assert findings(tmp_path / "out")[0]["alarm"] is None
