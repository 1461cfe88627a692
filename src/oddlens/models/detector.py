"""Faster R-CNN over a frozen backbone: a small one on a vision transformer, or one of torchvision's."""

from typing import Any, Self

from torch import Tensor, nn

from oddlens.errors import ModelError, first_line, unknown_name
from oddlens.models.backbone import Backbone
from oddlens.parts import Part

_TORCHVISION_NAMES = (
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)


def _unchanged(image: Tensor, target: Any = None) -> tuple[Tensor, Any]:
    return image, target


class Detector(Part):
    """Holds a torchvision `FasterRCNN` as `detector`. Its labels count from 1, as 0 is the background.

    Inputs come resized and normalised by a `Preprocess`, so torchvision's own transform only pads them.
    """

    def adopt(self, detector: Any, stride: int, score_threshold: float, nms_threshold: float) -> None:
        transform = detector.transform
        transform.resize, transform.size_divisible = _unchanged, stride
        transform.image_mean, transform.image_std = [0.0] * 3, [1.0] * 3
        detector.roi_heads.score_thresh, detector.roi_heads.nms_thresh = score_threshold, nms_threshold
        detector.backbone.requires_grad_(False)
        self.detector: Any = detector

    @property
    def backbone(self) -> nn.Module:
        return self.detector.backbone

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images: Tensor | list[Tensor]) -> list[dict[str, Tensor]]:
        return self.detector(list(images))


class BackboneDetector(Detector):
    """A small Faster R-CNN on a frozen vision transformer's one feature map."""

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        hidden: int = 512,
        proposals: int = 100,
        score_threshold: float = 0.5,
        nms_threshold: float = 0.3,
    ) -> None:
        from torchvision.models.detection import FasterRCNN, faster_rcnn, rpn
        from torchvision.ops import MultiScaleRoIAlign, poolers

        super().__init__()
        anchors = rpn.AnchorGenerator([[backbone.stride * patches for patches in (3, 6, 12, 20)]], [[0.5, 1.0, 2.0]])
        proposer = rpn.RPNHead(hidden // 4, anchors.num_anchors_per_location()[0])
        proposer.conv = nn.Sequential(nn.Conv2d(backbone.width, hidden // 4, 1), nn.ReLU(), proposer.conv)
        pool = MultiScaleRoIAlign(["0"], output_size=4, sampling_ratio=2)
        # Left to itself, it would round the stride to a power of two.
        pool.scales, pool.map_levels = [1 / backbone.stride], poolers.LevelMapper(0, 0)
        backbone.out_channels = backbone.width  # type: ignore[assignment]
        detector = FasterRCNN(
            backbone,
            rpn_anchor_generator=anchors,
            rpn_head=proposer,
            rpn_pre_nms_top_n_train=6 * proposals,
            rpn_pre_nms_top_n_test=6 * proposals,
            rpn_post_nms_top_n_train=2 * proposals,
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=pool,
            box_head=faster_rcnn.TwoMLPHead(backbone.width * 16, hidden),
            box_predictor=faster_rcnn.FastRCNNPredictor(hidden, classes + 1),
            box_batch_size_per_image=64,
        )
        self.adopt(detector, backbone.stride, score_threshold, nms_threshold)


class TorchvisionDetector(Detector):
    """A torchvision Faster R-CNN that starts from its COCO weights, with a new last layer for `classes`."""

    def __init__(
        self,
        classes: int,
        name: str = _TORCHVISION_NAMES[0],
        coco_weights: bool = True,
        score_threshold: float = 0.5,
        nms_threshold: float = 0.3,
    ) -> None:
        from torchvision.models import get_model
        from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

        super().__init__()
        if name not in _TORCHVISION_NAMES:
            raise unknown_name("torchvision detector", name, _TORCHVISION_NAMES)
        try:
            detector = get_model(name, weights="DEFAULT" if coco_weights else None, weights_backbone=None)
        except OSError as error:
            raise ModelError(
                f"Cannot fetch torchvision's weights for {name} ({first_line(error)}): go online for the first use."
            ) from error
        heads = detector.roi_heads
        heads.box_predictor = FastRCNNPredictor(heads.box_predictor.cls_score.in_features, classes + 1)
        detector.backbone.pretrained = coco_weights
        self.adopt(detector, 32, score_threshold, nms_threshold)
