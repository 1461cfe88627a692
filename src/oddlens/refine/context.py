"""The road monitor's view across the frame: is this unfamiliar patch part of a thing, or only new scenery?"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.refine.affinity import cosines
from oddlens.refine.base import Refinement

# The networks work in log-odds. A cosine distance of `EVEN` stands for even odds, and 1 more for `SLOPE` more.
EVEN, SLOPE = 0.6, 20.0
_TEMPERATURE = 0.15
_SPREAD_CUES = 4  # distance, attention, likeness to the class token, and lying on the frame's border
_OTHER_CUES = 11


def salience_of(evidence: Evidence) -> Tensor:
    """`Backbone.with_salience`'s maps at about unit scale: the heads' mean, the class token's cosine, each head."""
    if not evidence.layers or evidence.layers[0].ndim != 4:
        raise InputError("This step reads a class token's attention: use a SalientSegmenter, or 'affinity+guided'.")
    attention, likeness = (evidence.layers[0][:, :-1] + 1.5) / 2, 5 * evidence.layers[0][:, -1:] - 1
    return torch.cat([attention.mean(1, keepdim=True), likeness, attention], 1)


def neighbour_likeness(features: Tensor) -> Tensor:
    """`[B,4,h,w]`: each cell's cosine to those above, below, left and right of it, at about unit scale."""
    cells = F.normalize(features.permute(0, 2, 3, 1), dim=3)
    down, across = ((cells * cells.roll(1, axis)).sum(3)[:, None] - 1 for axis in (1, 2))
    # Beyond the border a cell meets itself.
    down = down * (torch.arange(down.shape[2], device=down.device) > 0)[:, None]
    across = across * (torch.arange(across.shape[3], device=down.device) > 0)
    return 6 * torch.cat([down, down.roll(-1, 2), across, across.roll(-1, 3)], 1) + 1.2


class Context(Refinement):
    """From prototype distances to a map of unknown things, on the same grid and scale. `oddlens train` sets it up.

    A fixed rule and a small network both read the `cues`, which say nothing of what the thing is; `trust` is the
    network's share. A probe on the features themselves adds things of a cell or two, with log-odds shifted by `small`.
    """

    def __init__(self, width: int, classes: int, heads: int, trust: float = 0.5, small: float = -1.0) -> None:
        super().__init__()
        self.trust, self.small = trust, small
        hidden = 40
        self.entry = nn.Conv2d(2 * _SPREAD_CUES + _OTHER_CUES + heads + classes, hidden, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(hidden, hidden, 3, padding=gap, dilation=gap) for gap in (1, 2, 1))
        self.exit = nn.Conv2d(hidden, 1, 1)
        self.probe = nn.Sequential(nn.Conv2d(width, 64, 1), nn.ReLU(), nn.Conv2d(64, 1, 1))

    def forward(self, score: Tensor, evidence: Evidence, image: Tensor) -> Tensor:
        cues = self.cues(score, evidence)
        odds = self.fuse(self.rule(cues), self.network(cues), self.probe(evidence.features), self.trust, self.small)
        return EVEN + odds[:, 0] / SLOPE

    @staticmethod
    def fuse(rule: Tensor, network: Tensor, probe: Tensor, trust: float, small: float) -> Tensor:
        large = (1 - trust) * rule + trust * network
        return torch.maximum(large, probe + small) + F.softplus(-(large - probe - small).abs())

    @staticmethod
    def rule(cues: Tensor) -> Tensor:
        """Unknown is what is far from the prototypes, draws attention, and is what the picture is about."""
        return 4 * cues[:, :1] + 2 * cues[:, 1:2] + 2 * cues[:, _SPREAD_CUES + 2 : _SPREAD_CUES + 3] - 3

    def network(self, cues: Tensor) -> Tensor:
        hidden = self.entry(cues).relu()
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        return self.exit(hidden)

    @staticmethod
    def cues(score: Tensor, evidence: Evidence) -> Tensor:
        """`[B,cues,h,w]`, each at about unit scale. The first were averaged over close, then loose, look-alikes."""
        distance, salience = 5 * (score[:, None] - 0.45), salience_of(evidence)
        inner = [
            (place > 0) & (place.flip(0) > 0) for place in (score.new_ones(n).cumsum(0) - 1 for n in score.shape[1:])
        ]
        border = (2.0 * ~(inner[0][:, None] & inner[1])).expand_as(distance)
        own = torch.cat([distance, salience[:, :2], border], 1).flatten(2)
        loose = cosines(evidence.features).sub_(1).div_(_TEMPERATURE).exp_()
        close = loose * loose
        spread = [_two_rounds(own, weights) for weights in (close, loose)]
        # The frame's own backdrop and its most suspect part, as this first estimate sees them.
        first = spread[0][:, :1] + 0.4 * spread[0][:, 1:2]
        first = first - first.mean(2, keepdim=True)
        backdrop = (-2 * first / (first.square().mean(2, keepdim=True) + 1e-6).sqrt()).sigmoid()
        cells = F.normalize(evidence.features.flatten(2).mT, dim=2)
        centres = F.normalize(torch.cat([(3 * first).softmax(2), backdrop], 1) @ cells, dim=2)
        nearest_backdrop = 1 + 1.5 * _TEMPERATURE * (backdrop.square().square() @ close + 1e-12).log()
        across = torch.cat([*spread, 3 * centres @ cells.mT - 1.25, nearest_backdrop], 1).unflatten(2, score.shape[1:])
        logits = evidence.logits
        top = logits.amax(1, keepdim=True)
        odds = (logits - top).exp()
        total = odds.sum(1, keepdim=True)
        classes = [2 * odds / total, 2 - (top + total.log()) / 4]
        return torch.cat([across, distance, salience, neighbour_likeness(evidence.features), *classes], 1)


def _two_rounds(maps: Tensor, weights: Tensor) -> Tensor:
    """Of averaging `[B,C,P]` with symmetric `weights [B,P,P]`, whose sums ride along as one more map."""
    sums = torch.cat([maps, torch.ones_like(maps[:, :1])], 1) @ weights
    return (sums[:, :-1] / sums[:, -1:]) @ weights / sums[:, -1:]
