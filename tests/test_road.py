"""The built-in monitors, and the recipe that makes them."""

import json

import numpy as np
import pytest
import torch
from toys import cli, write_frames

import oddlens
from oddlens.data.splits import open_split
from oddlens.data.synthetic import street_scene, write_streets
from oddlens.evidence import UNKNOWN, VOID
from oddlens.metrics import ood_metrics
from oddlens.packed import multiplies_bytes
from oddlens.training.road_scenes import Photo, practice_scene

RECIPE = """
task = "road"
out = "out"
backbone = "test_vit.r160_in1k"
pretrained = false
prototypes = 64
scenes = 8
streets = { fit = "streets", calibrate = "streets", every = 1, spans = [640] }
photos = { fit = "voc/all.json", calibrate = "voc/all.json", vehicles = ["car"], held_out = ["car"], spans = [640] }
steps = { head = 3, probe = 3, context = 3, matting = 3 }
monitors.tiny = { span = 320, false_alarms = 0.2 }
"""


@pytest.fixture(scope="module")
def fast(backbone_weights):
    return oddlens.load("road-fast")


def test_the_recipe_builds_a_calibrated_monitor(tmp_path):
    write_streets(tmp_path / "streets", range(4), (320, 480))
    for file in sorted((tmp_path / "streets").glob("*/street*")):
        file.rename(file.with_name(f"drive{int(file.stem[-1]) % 2}_{file.name}"))
    write_frames(tmp_path / "voc", [street_scene(seed, (320, 480))[0] for seed in range(4)])
    photos = [{"id": n, "file_name": f"{n}.png", "height": 320, "width": 480} for n in range(4)]
    boxes = [{"id": n, "image_id": n, "category_id": 1, "bbox": [100, 100, 200, 120]} for n in range(4)]
    notes = {"images": photos, "annotations": boxes, "categories": [{"id": 1, "name": "car"}]}
    (tmp_path / "voc/all.json").write_text(json.dumps(notes))
    (tmp_path / "road.toml").write_text(RECIPE)
    assert cli("train", tmp_path / "road.toml").exit_code == 0
    monitor = oddlens.load(tmp_path / "out/tiny.safetensors")
    result = monitor(tmp_path / "streets/images/drive0_street0.jpg")
    assert monitor.decision.frames == 8 and result.score.shape == (1, 320, 480) and result.score.std() > 0
    assert "--overwrite" in cli("train", tmp_path / "road.toml").stderr


def test_a_practice_scene_labels_what_it_draws():
    grey = Photo(np.full((300, 400, 3), 120, np.uint8), np.zeros((300, 400), np.int16), np.ones((300, 400), bool))
    skins = [np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)]
    scenes = [practice_scene(grey, skins, 14, np.random.default_rng(seed)) for seed in range(6)]
    change = np.concatenate([np.abs(s.image - np.median(s.image, (0, 1))).sum(2).ravel() for s in scenes])
    assert ood_metrics(change, np.concatenate([s.labels.ravel() for s in scenes]) == UNKNOWN).auroc > 0.85


@pytest.mark.parametrize("cover", [0, 20, 255, np.linspace((220, 70, 40), (30, 5, 5), 640)])
def test_a_covered_lens_is_never_all_clear(fast, cover):
    noise = np.random.default_rng(0).integers(-6, 7, (360, 640, 3))
    result = fast((cover + noise).clip(0, 255).astype(np.uint8))
    assert result.alarm and result.unfamiliar


def test_calibrating_on_one_street_leaves_the_others_familiar(backbone_weights):
    monitor = oddlens.load("road-fast")
    shipped = monitor.decision
    monitor.calibrate([street_scene(0)[0]] * 3, 0.25)
    assert monitor.decision.scene_limit >= shipped.scene_limit and monitor.decision.threshold != shipped.threshold


def test_a_frame_scores_the_same_in_a_batch(fast):
    pictures = np.stack([street_scene(seed, (90, 160), unknown=True)[0] for seed in range(2)])
    torch.testing.assert_close(fast(pictures).score[1], fast(pictures[1]).score[0], atol=0.03, rtol=0)


def test_the_int8_export_needs_no_frames_and_agrees(fast, tmp_path):
    fast.export(tmp_path / "fast.onnx", int8=True)
    picture = street_scene(3, (360, 640), unknown=True)[0]
    ours, exported = fast(picture), oddlens.load(tmp_path / "fast.onnx")(picture)
    assert exported.alarm == ours.alarm and (exported.score - ours.score).abs().mean() < 0.03


def test_the_road_monitor_outlines_real_animals(backbone_weights, real_data):
    monitor, frames = oddlens.load("road"), list(open_split(real_data / "road-anomaly")[::5])
    results, labels = [monitor(frame.image) for frame in frames], np.stack([frame.labels for frame in frames])
    scores = torch.cat([result.score for result in results]).numpy()
    assert ood_metrics(scores[labels != VOID], labels[labels != VOID] == UNKNOWN).ap > 0.85
    for result, truth in zip(results, labels, strict=True):
        found = monitor.objects(result)[0][0]
        assert (truth[found.box[1] : found.box[3], found.box[0] : found.box[2]][found.mask] == UNKNOWN).any()


def test_an_ordinary_street_is_quiet(fast, real_data):
    alarms = [bool(fast(frame.image).alarm) for frame in open_split(real_data / "camvid/test")[::12]]
    assert np.mean(alarms) <= 0.2


@pytest.mark.skipif(not multiplies_bytes(), reason="this CPU has no VNNI")
def test_only_a_shipped_threshold_runs_in_int8(backbone_weights, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": True})
    monitor, street = oddlens.load("road-fast"), street_scene(0, (180, 320), unknown=True)[0]
    rough = monitor(street).score
    monitor.calibrate([street] * 3, 0.25).save(tmp_path / "own.safetensors")
    own = oddlens.load(tmp_path / "own.safetensors")(street).score
    assert own.equal(monitor(street).score) and 1e-4 < (rough - own).abs().mean() < 0.03
