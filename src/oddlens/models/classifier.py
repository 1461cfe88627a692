"""A classifier over a frozen pretrained backbone."""

from torch import Tensor, nn

from oddlens.evidence import Evidence
from oddlens.models.backbone import Backbone
from oddlens.parts import Part


class BackboneClassifier(Part):
    """An MLP on the mean of the backbone's patch features, which are also the features that scores see."""

    def __init__(self, backbone: Backbone, classes: int, hidden: int = 256) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = nn.Sequential(nn.Linear(backbone.width, hidden), nn.GELU(), nn.Linear(hidden, classes))

    def evidence(self, inputs: Tensor) -> Evidence:
        features = self.backbone(inputs).mean((2, 3))
        return Evidence(features, self.head(features))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.evidence(inputs).logits
