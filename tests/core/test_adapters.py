"""Real model families, with random weights. Each is checked against its own last layer and its own output."""

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import transformers
from model_zoo import detr, faster_rcnn, lively, segformer
from torch import nn
from torch.nn import functional as F
from torchvision import models
from toys import frame, segmenter

import oddlens
from oddlens.adapters import discover
from oddlens.errors import ModelError

SEGMENTERS = models.segmentation
BARE = {"weights_backbone": None, "num_classes": 5}
SMALL = {"encoder_name": "resnet18", "encoder_weights": None, "classes": 5}


def upernet():
    backbone = transformers.ConvNextConfig(
        hidden_sizes=[8] * 4, depths=[1] * 4, out_features=[f"stage{stage}" for stage in (1, 2, 3, 4)]
    )
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=16, auxiliary_in_channels=8, auxiliary_channels=16, num_labels=5
    )
    return transformers.UperNetForSemanticSegmentation(config)


def small_fcn():
    backbone = models._utils.IntermediateLayerGetter(models.resnet18(), {"layer4": "out", "layer3": "aux"})
    return SEGMENTERS.FCN(backbone, SEGMENTERS.fcn.FCNHead(512, 5), SEGMENTERS.fcn.FCNHead(256, 5))


FAMILIES = {
    "deeplab": (lambda: SEGMENTERS.deeplabv3_mobilenet_v3_large(aux_loss=True, **BARE), ["classifier.4"], 256),
    "fcn": (small_fcn, ["classifier.4"], 128),
    "lraspp": (
        lambda: SEGMENTERS.lraspp_mobilenet_v3_large(**BARE),
        ["classifier.low_classifier", "classifier.high_classifier"],
        168,
    ),
    "unet-softmax-aux": (
        lambda: smp.Unet(activation="softmax2d", aux_params={"classes": 5}, **SMALL),
        ["segmentation_head.0"],
        16,
    ),
    "fpn": (lambda: smp.FPN(**SMALL), ["segmentation_head.0"], 128),
    "pspnet": (lambda: smp.PSPNet(**SMALL), ["segmentation_head.0"], 512),
    "segformer": (segformer, ["decode_head.classifier"], 16),
    "upernet": (upernet, ["decode_head.classifier"], 16),
}


def main_output(result):
    if isinstance(result, dict):
        return result["out" if "out" in result else "logits"]
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_finds_a_segmenters_main_head(family):
    make, heads, width = FAMILIES[family]
    model, inputs = lively(make()), torch.randn(2, 3, 64, 96)
    monitor = oddlens.Monitor(model, "energy").fit([inputs])
    entering = []
    with model.get_submodule(heads[0]).register_forward_pre_hook(lambda _, given: entering.append(given[0])):
        own = main_output(model(inputs))
    result = monitor(inputs)
    assert list(monitor.adapter.wiring.heads) == heads
    assert result.evidence.features.shape[1] == width
    torch.testing.assert_close(result.evidence.features[:, : entering[0].shape[1]], entering[0])
    assert (result.prediction == F.interpolate(own, (64, 96), mode="bilinear").argmax(1)).float().mean() > 0.999
    # Scored on the features' grid, and only then enlarged.
    expected = F.interpolate(-result.evidence.logits.logsumexp(1, keepdim=True), (64, 96), mode="bilinear")
    torch.testing.assert_close(result.score, expected[:, 0])
    assert monitor(frame(size=(70, 101))).score.shape == (1, 70, 101)


@torch.no_grad()
def test_mask2former_votes_as_hugging_face_does():
    backbone = transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_features=[f"stage{stage}" for stage in (1, 2, 3, 4)]
    )
    sizes = dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"], 32)
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=2, num_queries=6, num_labels=4, **sizes
    )
    model, inputs = transformers.Mask2FormerForUniversalSegmentation(config).eval(), torch.randn(1, 3, 64, 96)
    own = model(inputs)
    classes, masks = own.class_queries_logits[0].softmax(1), own.masks_queries_logits[0].sigmoid()
    votes = sum(classes[query, :4, None, None] * masks[query] for query in range(6))
    result = oddlens.Monitor(model, "rba").fit([inputs])(inputs)
    expected = F.interpolate(-votes.tanh().sum(0)[None, None], (64, 96), mode="bilinear")
    torch.testing.assert_close(result.score, expected[0])


def hugging_face_vit():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, num_labels=5, **sizes))


CLASSIFIERS = {
    "torchvision": lambda: models.resnet18(num_classes=5),
    "timm": lambda: timm.create_model("test_vit", num_classes=5),
    "hugging-face": hugging_face_vit,
    "flattening": lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(64, 5)),
}


@pytest.mark.parametrize("family", CLASSIFIERS)
@torch.no_grad()
def test_scores_a_classifiers_own_logits(family):
    model = CLASSIFIERS[family]().eval()
    inputs = torch.randn(4, 3, *[160 if family == "timm" else 32] * 2)
    monitor = oddlens.Monitor(model, "energy").fit([inputs])
    result, own = monitor(inputs), main_output(model(inputs))
    torch.testing.assert_close(result.score, -own.logsumexp(1))
    assert result.prediction.equal(own.argmax(1))
    assert monitor(frame(size=(70, 101))).score.shape == (1,)


@torch.no_grad()
def test_box_scores_stay_with_their_boxes_through_nms():
    model, inputs = faster_rcnn(), torch.rand(2, 3, 64, 96)
    monitor = oddlens.Monitor(model, "energy").fit([inputs])
    result, own = monitor(inputs), model(list(inputs))
    assert [len(scores) for scores in result.score] == [len(found["boxes"]) for found in own] != [0, 0]
    for ours, theirs in zip(result.prediction, own, strict=True):
        torch.testing.assert_close(ours, theirs)
    # A row of logits that belongs to a box gives back that box's confidence.
    labels, confidence = (torch.cat([found[key] for found in own]) for key in ("labels", "scores"))
    torch.testing.assert_close(result.logits.softmax(1).gather(1, labels[:, None])[:, 0], confidence)
    torch.testing.assert_close(torch.cat(result.score), -result.logits[:, 1:].logsumexp(1))


@torch.no_grad()
def test_nms_keeps_the_third_proposal_then_the_first_or_nothing():
    model, inputs = faster_rcnn(), torch.rand(1, 3, 64, 96)
    proposals = torch.tensor([[0.0, 0, 20, 20], [1, 1, 21, 21], [40, 30, 80, 60]])
    logits = torch.tensor([[0.0, 4, -9], [0, 3, -9], [0, -9, 6]])
    model.rpn.register_forward_hook(lambda *_: ([proposals], {}))
    model.roi_heads.box_predictor.register_forward_hook(lambda *_: (logits, torch.zeros(3, 12)))
    monitor = oddlens.Monitor(model, "max-logit").fit([inputs])
    result = monitor(inputs)
    assert result.score[0].tolist() == [-6, -4]
    assert result.prediction[0]["boxes"].equal(proposals[[2, 0]])
    monitor.calibrate([inputs], 0.5)
    logits[:, 0] = 50
    result = monitor(inputs)
    assert result.score[0].shape == (0,) and result.alarm.tolist() == [False] and monitor.objects(result) == [[]]


@torch.no_grad()
def test_detr_keeps_the_boxes_that_hugging_face_keeps():
    model, inputs = detr(), torch.randn(2, 3, 64, 96)
    result = oddlens.Monitor(model, "energy").fit([inputs])(inputs)
    own = transformers.DetrImageProcessor().post_process_object_detection(model(inputs), 0.5, [(64, 96)] * 2)
    assert sum(map(len, result.score)) > 0
    for ours, theirs, scores in zip(result.prediction, own, result.score, strict=True):
        torch.testing.assert_close(ours, theirs)
        assert len(scores) == len(theirs["boxes"])


class Scrambled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = segmenter()

    def forward(self, inputs):
        return self.inner(inputs).flip(1) ** 3


def test_a_head_that_cannot_be_found_can_be_named():
    with pytest.raises(ModelError, match=r"Found no head.*'inner\.3'"):
        discover(Scrambled(), (8, 8))
    with pytest.raises(ModelError, match=r"did you mean 'inner\.3'"):
        discover(Scrambled(), (8, 8), heads=["iner.3"])
    inputs = torch.randn(1, 3, 8, 8)
    result = oddlens.Monitor(Scrambled(), "energy", head="inner.3").fit([inputs])(inputs)
    torch.testing.assert_close(result.score, -segmenter()(inputs).logsumexp(1))
