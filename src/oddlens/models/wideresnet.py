"""Wide residual networks for small pictures (Zagoruyko and Komodakis, 2016)."""

from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.parts import Part


class _Block(nn.Module):
    """A pre-activation block. It takes its input both plain and activated, and returns its output both ways."""

    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        reshapes = inputs != outputs or stride != 1
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if reshapes else None
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, plain: Tensor, activated: Tensor) -> tuple[Tensor, Tensor]:
        plain = self.residual(activated) + (plain if self.shortcut is None else self.shortcut(activated))
        return plain, F.relu(self.norm(plain), inplace=True)


class WideResNet(Part):
    """WRN-`depth`-`widen`. A `stem_stride` of 2 makes it four times cheaper.

    `Evidence.layers` holds the pooled channels of the last `layers` blocks, the last of which is also `features`.
    """

    def __init__(
        self, classes: int, depth: int = 40, widen: int = 2, dropout: float = 0.3, stem_stride: int = 1, layers: int = 3
    ) -> None:
        super().__init__()
        if depth < 10 or (depth - 4) % 6:
            raise InputError(f"A WideResNet cannot have depth {depth}: use 10, 16, 22, 28, 34, 40 and so on.")
        width = 16 * stem_stride
        self.stem = nn.Conv2d(3, width, 2 + stem_stride, stem_stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.blocks = nn.ModuleList()
        for group, base in enumerate((16, 32, 64)):
            for place in range((depth - 4) // 6):
                self.blocks.append(_Block(width, base * widen, 2 if group and not place else 1, dropout))
                width = base * widen
        self.head = nn.Linear(width, classes)
        self.layers = layers

    def evidence(self, inputs: Tensor) -> Evidence:
        plain = self.stem(inputs)
        activated = F.relu(self.norm(plain), inplace=True)
        pooled = []
        for place, block in enumerate(self.blocks):
            plain, activated = block(plain, activated)
            if place >= len(self.blocks) - max(self.layers, 1):
                pooled.append(F.adaptive_avg_pool2d(activated, 1).flatten(1))
        return Evidence(pooled[-1], self.head(pooled[-1]), tuple(pooled) if self.layers else ())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.evidence(inputs).logits
