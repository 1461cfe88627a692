"""Exports are run with onnxruntime alone, as a robot would."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from model_zoo import faster_rcnn
from torch import nn
from toys import (
    classifier,
    cli,
    findings,
    frame,
    frames,
    own_unet,
    python,
    segmenter,
    watching,
    write_clip,
    write_frames,
)

import oddlens
from oddlens.errors import InputError, ModelError

ROOT = Path(__file__).parents[2]
SQUARE = (40, 10, 56, 26)


def run(path, pictures):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {"image": np.stack(pictures)})
    return dict(zip([output.name for output in session.get_outputs()], values, strict=True))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    monitor = watching(segmenter(2), ["mahalanobis", "hybrid+gaussian"], preprocess=oddlens.Preprocess(span=112))
    monitor.watch_region([[0, 1]])
    path = tmp_path_factory.mktemp("export") / "m.onnx"
    monitor.export(path)
    return monitor, path


@pytest.mark.parametrize("size", [(144, 192), (48, 64), (301, 77), (5, 3)])
def test_every_third_column_white_agrees_borders_included(exported, size):
    monitor, path = exported
    pictures = frames(range(3), size)
    pictures[0][:, ::3] = 255
    ours, theirs = monitor(pictures), run(path, pictures)
    np.testing.assert_allclose(theirs["score"], ours.score, rtol=1e-3, atol=5e-3)
    np.testing.assert_allclose(theirs["score.hybrid+gaussian"], ours.scores["hybrid+gaussian"], atol=5e-3)
    assert (theirs["classes"] == ours.prediction.numpy()).mean() > 0.999
    assert theirs["alarm"].tolist() == ours.alarm.tolist()


def test_threshold_region_and_scene_are_in_the_graph(exported):
    pictures = [frame(1), frame(1, square=SQUARE), frame(1, square=(4, 10, 20, 26)), frame(1) * 0 + 120]
    outputs = run(exported[1], pictures)
    assert outputs["alarm"].tolist() == [False, True, False, True]
    assert outputs["unfamiliar"].tolist() == [False, False, False, True]
    assert outputs["mask"][1, 10:26, 40:56].all() and outputs["mask"].sum() < 20 * 20


def test_the_file_stands_alone_and_names_no_folder(exported):
    path = exported[1]
    onnx.checker.check_model(path)
    assert list(path.parent.iterdir()) == [path] and str(ROOT).encode() not in path.read_bytes()


def test_scan_and_info_take_an_export(exported, tmp_path):
    folder = write_frames(tmp_path / "in", [frame(1), frame(1, square=SQUARE)])
    assert cli("scan", folder, "--monitor", exported[1], "--out", tmp_path / "out").exit_code == 0
    oddlens.scan(exported[0], folder, tmp_path / "own")
    boxes = [[[each["box"] for each in row["objects"]] for row in findings(tmp_path / out)] for out in ("out", "own")]
    assert boxes[0] == boxes[1] and [len(each) for each in boxes[0]] == [0, 1]
    assert "score, score.hybrid+gaussian, classes, mask, alarm" in cli("info", exported[1]).output


def test_the_camera_example(exported, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", [frame(1), frame(2, square=SQUARE)])
    lines = python(ROOT / "examples/onnxruntime_camera.py", exported[1], clip).splitlines()
    assert ["ALARM" in line for line in lines] == [False, True]


def test_a_classifier(tmp_path):
    monitor = oddlens.Monitor(classifier()).fit(frames(range(30)))
    monitor.export(tmp_path / "m.onnx")
    pictures = [frame(40), frame(41, square=SQUARE), frame(42)]
    outputs = run(tmp_path / "m.onnx", pictures)
    np.testing.assert_allclose(outputs["score"], monitor(pictures).score, rtol=1e-3, atol=0.02)
    assert outputs["classes"].tolist() == monitor(pictures).prediction.tolist() and "alarm" not in outputs


def test_a_detector(tmp_path):
    monitor = watching(faster_rcnn())
    monitor.export(tmp_path / "m.onnx")
    picture = np.random.default_rng(0).integers(0, 256, (80, 100, 3), np.uint8)
    ours, theirs = monitor(picture), run(tmp_path / "m.onnx", [picture])
    assert len(theirs["score"]) > 1
    np.testing.assert_allclose(theirs["boxes"], ours.prediction[0]["boxes"], atol=0.01)
    np.testing.assert_allclose(theirs["score"], ours.score[0], rtol=1e-2)


def test_int8_sets_the_threshold_again_and_keeps_the_budget(tmp_path):
    size = (16, 16)
    normal, fresh = np.stack(frames(range(100, 500), size)), frames(range(1000, 3000), size)
    monitor = oddlens.Monitor(own_unet(), "hybrid").fit(frames(range(9), size)).calibrate(normal, 0.1)
    with pytest.raises(InputError, match="--normal"):
        monitor.export(tmp_path / "m.onnx", int8=True)
    monitor.export(tmp_path / "m.onnx", int8=True, normal=normal)
    assert 0.06 < run(tmp_path / "m.onnx", fresh)["alarm"].mean() < 0.14
    assert oddlens.load(tmp_path / "m.onnx").decision.threshold != monitor.decision.threshold
    weights = onnx.load(tmp_path / "m.onnx").graph.initializer
    assert sum(each.data_type == onnx.TensorProto.INT8 and len(each.dims) == 4 for each in weights) == 6


class DiffersWhenTraced(nn.Module):
    def forward(self, features):
        return features.roll(1, 3) if torch.compiler.is_exporting() else features


def test_an_export_that_disagrees_is_not_written(tmp_path):
    monitor = watching(nn.Sequential(DiffersWhenTraced(), segmenter()), "energy")
    with pytest.raises(ModelError, match="disagrees"):
        monitor.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
