import functools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import UNKNOWN
from oddlens.losses import LOSSES
from oddlens.models import Backbone, BackboneDetector, load_checkpoint
from oddlens.training import train
from oddlens.training.augment import jitter, paste
from oddlens.training.examples import outlier_classes
from oddlens.training.schema import Outliers


@pytest.mark.parametrize("name", ["unet", "patches", "wrn", "pooled"])
def test_each_model_learns_the_colours(toys, tmp_path, name):
    metrics = train(toys / f"{name}.toml", changes={"out": tmp_path, "steps": 50, "optimizer": {"learning_rate": 0.02}})
    assert metrics["accuracy"] > 0.85
    assert json.loads((tmp_path / "metrics.json").read_text())["accuracy"] == metrics["accuracy"]
    assert set(load_checkpoint(tmp_path / "model.safetensors").class_names) == {"red", "green", "blue"}
    assert not (tmp_path / "resume.safetensors").exists()


def test_reported_miou_is_that_of_the_saved_model(toys, tmp_path):
    metrics = train(toys / "unet.toml", changes={"out": tmp_path, "steps": 12})
    saved = load_checkpoint(tmp_path / "model.safetensors")
    frames, masks = (
        np.stack([np.array(Image.open(path)) for path in sorted((toys / "masks" / part).iterdir())])
        for part in ("images", "labels")
    )
    prediction = saved.model(saved.preprocess(torch.from_numpy(frames))).argmax(1).numpy()
    expected = jaccard_score(masks[masks != 255], prediction[masks != 255], average="macro")
    assert metrics["miou"] == pytest.approx(expected, abs=1e-3)


def test_bfloat16_learns_and_keeps_float32_weights(toys, tmp_path):
    plain, mixed = (
        train(toys / "wrn.toml", changes={"out": tmp_path / precision, "steps": 6, "precision": precision})["loss"]
        for precision in ("float32", "bfloat16")
    )
    assert mixed != plain and mixed < np.log(3)
    assert load_checkpoint(tmp_path / "bfloat16/model.safetensors").model.head.weight.dtype == torch.float32


def test_held_out_classes_are_not_in_the_model(toys, tmp_path):
    train(toys / "unet.toml", changes={"out": tmp_path, "data": {"hold_out": ["green"]}})
    saved = load_checkpoint(tmp_path / "model.safetensors")
    assert saved.class_names == ("red", "blue") and saved.model.head.out_channels == 2


@pytest.mark.parametrize("name", ["unet", "patches", "wrn", "pooled"])
def test_every_loss_trains_every_model(toys, tmp_path, name):
    losses = {loss: {"weight": 0.1} for loss in LOSSES if loss != "logit_norm"}
    plain, taught = (
        train(toys / f"{name}.toml", changes={"out": tmp_path / str(len(chosen)), "losses": chosen})["loss"]
        for chosen in ({}, losses)
    )
    assert np.isfinite(taught) and taught != plain


def test_detector_learns_and_fine_tuning_changes_only_its_classification_layer(toys, tmp_path):
    recipe = toys / "detector.toml"
    changes = {"out": tmp_path, "steps": 60, "batch_size": 2, "optimizer": {"learning_rate": 3e-3}}
    assert train(recipe, changes=changes)["map50"] > 0.5
    tuning = {"head_only": True, "start": tmp_path / "model.safetensors", "losses": {"semantic_hinge": {}}}
    train(recipe, changes=tuning | {"out": tmp_path / "se"})
    before, after = (
        load_checkpoint(path / "model.safetensors").model.state_dict() for path in (tmp_path, tmp_path / "se")
    )
    changed = {name.split(".", 3)[-1] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"cls_score.weight", "cls_score.bias"}
    saved = load_checkpoint(tmp_path / "se/model.safetensors")
    frame = torch.from_numpy(np.array(Image.open(toys / "boxes/images/1.png")))
    assert saved.class_names[saved.model(saved.preprocess(frame[None]))[0]["labels"][0]] == "blue"


def test_torchvision_detector_trains_with_its_backbone_frozen(toys, tmp_path):
    model = {"kind": "TorchvisionDetector", "name": "fasterrcnn_mobilenet_v3_large_320_fpn", "coco_weights": False}
    (tmp_path / "recipe.toml").write_text('task = "detector"\nout = "out"\nsteps = 1\nbatch_size = 1')
    data = {"train": toys / "boxes/train.json"}
    assert train(tmp_path / "recipe.toml", changes={"model": model, "data": data})["loss"] > 0
    detector = load_checkpoint(tmp_path / "out/model.safetensors").model.detector
    assert detector.roi_heads.box_predictor.cls_score.out_features == 3
    assert not any(count for name, count in detector.backbone.named_buffers() if name.endswith("batches_tracked"))


def test_boxes_pool_from_the_right_patches_at_a_stride_of_14():
    backbone = Backbone("test_vit.r160_in1k", pretrained=False)
    backbone.stride = 14
    pool = BackboneDetector(backbone, 2).detector.roi_heads.box_roi_pool
    columns = torch.arange(30.0).expand(1, 1, 30, 30)
    pooled = pool({"0": columns}, [torch.tensor([[280.0, 0, 336, 56]])], [(420, 420)])
    assert pooled.mean() == pytest.approx(22)


def test_cached_features_are_reused_only_for_the_same_input(toys, tmp_path, monkeypatch):
    calls, forward, init = [], Backbone.forward, Backbone.__init__

    @functools.wraps(init)
    def as_if_pretrained(self, *arguments, **settings):
        init(self, *arguments, **settings)
        self.pretrained = True

    monkeypatch.setattr(Backbone, "__init__", as_if_pretrained)
    monkeypatch.setattr(Backbone, "forward", lambda self, inputs: calls.append(1) or forward(self, inputs))
    changes, counts, losses = {"out": tmp_path / "out", "cache": tmp_path / "cache"}, [], []
    for more in ({}, {}, {"preprocess": {"mean": [0, 0, 0]}}):
        losses.append(train(toys / "patches.toml", True, changes=changes | more)["loss"])
        counts.append(len(calls))
    assert counts == [12, 12, 24] and losses[0] == losses[1] != losses[2]


def test_labels_of_the_wrong_kind_are_refused(toys, tmp_path):
    with pytest.raises(InputError, match="wrong kind of labels"):
        train(toys / "wrn.toml", changes={"out": tmp_path / "out", "data": {"train": toys / "masks", "test": None}})
    assert not (tmp_path / "out").exists()


def test_excluded_and_held_out_outlier_classes_are_never_trained_on(tmp_path):
    (tmp_path / "overlap.txt").write_bytes("\ufeffb\r\n\r\n d \r\n".encode())
    outliers = Outliers(path=tmp_path, exclude=tmp_path / "overlap.txt", hold_out_every=2)
    assert outlier_classes(outliers, tuple("abcdef")) == ([2, 5], [0, 4])
    with pytest.raises(InputError, match=r"overlap\.txt"):
        outlier_classes(outliers, ("cat", "dog"))


def test_jitter_gives_shifted_and_mirrored_copies():
    torch.manual_seed(0)
    frame = torch.randint(256, (6, 8, 3), dtype=torch.uint8)
    padded = F.pad(frame.permute(2, 0, 1).float(), (1, 1, 1, 1), mode="replicate")
    crops = torch.stack([padded[:, y : y + 6, x : x + 8] for y in range(3) for x in range(3)])
    results = jitter(frame.expand(300, -1, -1, -1), flip=True, shift=1)
    nearest = (results[:, None] - torch.cat([crops, crops.flip(3)])).abs().amax((2, 3, 4)).min(1)
    assert nearest.values.max() < 1e-2 and len(nearest.indices.unique()) == 18


def test_pasted_pixels_and_only_those_are_unknown():
    torch.manual_seed(0)
    for shape in [(40, 60), (9, 5)]:
        frame, labels = torch.zeros(*shape, 3, dtype=torch.uint8), torch.zeros(shape, dtype=torch.int16)
        paste(frame, labels, [torch.full((20, 300, 3), 200, dtype=torch.uint8)])
        assert (labels == UNKNOWN).any() and torch.equal(labels == UNKNOWN, frame[..., 0] == 200)
