"""The models that oddlens trains. Importing them here registers them, so that saved files can name them."""

from oddlens.models.backbone import Backbone, BackboneSegmenter, SalientSegmenter
from oddlens.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from oddlens.models.classifier import BackboneClassifier
from oddlens.models.detector import BackboneDetector, TorchvisionDetector
from oddlens.models.unet import UNet
from oddlens.models.wideresnet import WideResNet

__all__ = [
    "Backbone",
    "BackboneClassifier",
    "BackboneDetector",
    "BackboneSegmenter",
    "Checkpoint",
    "SalientSegmenter",
    "TorchvisionDetector",
    "UNet",
    "WideResNet",
    "load_checkpoint",
    "save_checkpoint",
]
