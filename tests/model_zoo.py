"""Tiny members of real model families, with random weights."""

import torch
import transformers
from torch import nn
from torchvision.models.detection import FasterRCNN, rpn
from torchvision.models.detection import faster_rcnn as heads
from torchvision.ops import MultiScaleRoIAlign


def lively(model):
    """Untrained BatchNorm statistics would shrink a deep model's features to nothing."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 64, 96))
    return model.eval()


def segformer():
    config = transformers.SegformerConfig(
        hidden_sizes=[8] * 4, depths=[1] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=16, num_labels=5
    )
    return transformers.SegformerForSemanticSegmentation(config)


def faster_rcnn(**settings):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        min_size=64,
        max_size=96,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=heads.TwoMLPHead(32, 16),
        box_predictor=heads.FastRCNNPredictor(16, 3),
        **settings,
    )
    nn.init.normal_(model.roi_heads.box_predictor.cls_score.weight, std=3)
    return model.eval()


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=6, num_labels=3, init_std=0.5, **sizes)
    model = transformers.DetrForObjectDetection(config)
    nn.init.normal_(model.class_labels_classifier.weight, std=1)
    model.class_labels_classifier.bias.data[-1] = -10
    return model.eval()
