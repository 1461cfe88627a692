import pickle
from pathlib import Path

import pytest
import torch
from training_toys import COLOURS, NAMES

from oddlens.errors import InputError, ModelError
from oddlens.files import read_tensors, write_tensors
from oddlens.models import (
    Backbone,
    BackboneClassifier,
    BackboneDetector,
    BackboneSegmenter,
    Checkpoint,
    UNet,
    WideResNet,
    load_checkpoint,
    save_checkpoint,
)
from oddlens.preprocess import Preprocess

# The `unet` toy recipe after 50 steps. Never write it again: it stands for the files that users already have.
FORMAT_1 = Path(__file__).parents[1] / "fixtures/checkpoint-format-1.safetensors"


def tiny_backbone():
    return Backbone("test_vit.r160_in1k", pretrained=False)


def test_a_checkpoint_of_format_1_still_tells_its_colours():
    saved = load_checkpoint(FORMAT_1)
    frames = torch.from_numpy(COLOURS).byte()[:, None, None].expand(-1, 16, 16, -1)
    assert saved.class_names == NAMES
    assert saved.model(saved.preprocess(frames))[:, :, 8, 8].argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: UNet(3, [4, 8]),
        lambda: WideResNet(3, 10, 1),
        lambda: BackboneSegmenter(tiny_backbone(), 3),
        lambda: BackboneClassifier(tiny_backbone(), 3),
        lambda: BackboneDetector(tiny_backbone(), 3, hidden=16, score_threshold=0.1),
    ],
)
def test_a_saved_model_answers_the_same(tmp_path, make):
    model, preprocess, inputs = make().eval(), Preprocess(size=(48, 64)), torch.randn(2, 3, 48, 64)
    save_checkpoint(tmp_path / "model.safetensors", Checkpoint(model, preprocess, NAMES))
    saved = load_checkpoint(tmp_path / "model.safetensors")
    assert (saved.preprocess, saved.class_names) == (preprocess, NAMES)
    torch.testing.assert_close(saved.model(inputs), model(inputs), rtol=0, atol=0)


def test_wrn_40_2_has_the_published_2_2_million_parameters():
    assert sum(parameter.numel() for parameter in WideResNet(10).parameters()) == 2_243_546


def test_a_pickle_is_refused_unopened(tmp_path, monkeypatch):
    torch.save(UNet(3, [4, 8]).state_dict(), tmp_path / "model.safetensors")
    for module, name in [(torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")]:
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(InputError, match="not an oddlens checkpoint"):
        load_checkpoint(tmp_path / "model.safetensors")
    assert load_checkpoint(FORMAT_1).class_names == NAMES


def test_damaged_and_newer_checkpoints_are_refused(tmp_path):
    path, (header, state) = tmp_path / "model.safetensors", read_tensors(FORMAT_1, "checkpoint")
    path.write_bytes(FORMAT_1.read_bytes()[:-10])
    with pytest.raises(InputError, match="cut short"):
        load_checkpoint(path)
    for changes, message in [
        ({"format": 99}, "upgrade oddlens"),
        ({"model": {"kind": "torch.nn.Identity"}}, "Unknown part"),
        ({"model": header["model"] | {"classes": 4}}, "do not fit"),
        ({"preprocess": None}, "damaged header"),
    ]:
        write_tensors(path, "checkpoint", header | changes, state)
        with pytest.raises((InputError, ModelError), match=message):
            load_checkpoint(path)
