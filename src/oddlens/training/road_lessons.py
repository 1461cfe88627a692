"""What the road monitor's networks learn from: normal views, scored as if they were new."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from oddlens.evidence import UNKNOWN, Evidence
from oddlens.refine import Context, Matting
from oddlens.scores import Prototypes
from oddlens.scores.prototypes import spherical_k_means
from oddlens.training.road_views import BACKDROP, BOXED, View

_SMALL_CELLS = 12
_ROWS_A_CENTRE = 48
# The weights of a cell in the context network's loss. Normal street and backdrop cells have 1.
_SMALL_WEIGHT, _KNOWN_VEHICLE_WEIGHT = 3.0, 0.5


@dataclass(frozen=True)
class Bank:
    """Prototypes that remember their origin, so that a view can be scored without those made from its like."""

    centres: Tensor
    origins: list[tuple[str, int]]  # the group, and the label of a box or else 0

    def score(self, without_group: str | None = None, without_label: int | None = None) -> Prototypes:
        kept = self.centres[[group != without_group and label != without_label for group, label in self.origins]]
        score = Prototypes(len(kept))
        score.centres = kept
        return score


def make_bank(streets: Sequence[View], boxed: Sequence[View], count: int) -> Bank:
    """Two fifths of `count` for the streets, and the rest in equal parts for the photos' backdrops and their boxes."""
    labels = sorted({int(label) for view in boxed for label in view.labels.unique() if label >= BOXED})
    centres: list[Tensor] = []
    origins: list[tuple[str, int]] = []
    for views, kinds, share in ((streets, [0], 0.4), (boxed, [BACKDROP], 0.3), (boxed, labels, 0.3)):
        rows = {
            (group, kind): torch.cat([_rows(view, kind) for view in views if view.group == group])
            for group, kind in product(sorted({view.group for view in views}), kinds)
        }
        # By the root of their rows, so that rare kinds keep some.
        roots = sum(len(each) ** 0.5 for each in rows.values())
        for origin, each in rows.items():
            if wanted := min(int(share * count * len(each) ** 0.5 / roots), len(each) // 4):
                centres.append(
                    spherical_k_means(each[torch.randperm(len(each))[: _ROWS_A_CENTRE * wanted]].float(), wanted)
                )
                origins += [origin] * wanted
    return Bank(torch.cat(centres).half().float(), origins)


def _rows(view: View, kind: int) -> Tensor:
    # A street's void cells stay in: they hold the bonnet, bins and other things that are no cause for alarm.
    return view.rows(view.share(view.labels == kind if kind else view.labels != UNKNOWN) > 0.99)


@dataclass(frozen=True)
class Lesson:
    """The `cues` of a view, and `targets [2,h,w]`: the weight of each cell as unknown and as normal."""

    view: View
    cues: Tensor
    targets: Tensor


def evidence_of(view: View, head: nn.Module) -> Evidence:
    features = view.features[None].float()
    return Evidence(features, head(features), (view.salience[None].float(),))


def _cues(view: View, head: nn.Module, bank: Bank, without_label: int | None = None) -> Tensor:
    evidence = evidence_of(view, head)
    return Context.cues(bank.score(view.group, without_label)(evidence), evidence)[0].half()


def small_solids(view: View) -> Tensor:
    """The pixels of solids that cover only a few cells."""
    parts, _ = ndimage.label((view.labels == UNKNOWN).numpy(), np.ones((3, 3)))
    small = np.bincount(parts.ravel()) <= _SMALL_CELLS * view.labels.numel() / view.features[0].numel()
    return torch.from_numpy(small[parts]) & (view.labels == UNKNOWN)


def plain(view: View) -> Tensor:
    """Normal pixels outside any box. A photo's subject beside a solid would teach that what stands out is normal."""
    return (view.labels >= 0) & (view.labels < BOXED)


def scene_lesson(view: View, head: nn.Module, bank: Bank) -> Lesson:
    solid, small, normal = view.share(torch.stack([view.labels == UNKNOWN, small_solids(view), plain(view)]))
    return Lesson(view, _cues(view, head, bank), torch.stack([solid + (_SMALL_WEIGHT - 1) * small, normal]))


def vehicle_lessons(view: View, head: nn.Module, bank: Bank, held_out: Sequence[int]) -> list[Lesson]:
    """A photo as it is, all normal. Then, for each `held_out` label in it, unknown to a bank without that kind."""
    outside, boxed = view.share(plain(view)) > 0.99, view.share(view.labels >= BOXED) > 0.99
    if not (outside.any() and boxed.any()):
        return []
    # Boxes are not masks: the vehicle is the part of its box that draws attention.
    cues = _cues(view, head, bank)
    salience = cues[1:3].float().sum(0)
    subject = boxed & (salience > (salience[boxed].mean() + salience[outside].mean()) / 2)
    lessons = [Lesson(view, cues, torch.stack([0.0 * outside, outside + _KNOWN_VEHICLE_WEIGHT * subject]))]
    for label in held_out:
        if (unknown := subject & (view.share(view.labels == label) > 0.99)).any():
            lessons.append(Lesson(view, _cues(view, head, bank, label), torch.stack([unknown, outside]).float()))
    return lessons


def matting_maps(lesson: Lesson, context: Context) -> tuple[Tensor, Tensor]:
    """On the cells: the three estimates that `Context` fuses, then the hints. On the guide, in bytes: RGB, targets."""
    view, cues = lesson.view, lesson.cues[None].float()
    features = view.features[None].float()
    hints = Matting.hints(Evidence(features, features[:, :0], (view.salience[None].float(),)))
    cells = torch.cat([context.rule(cues), context.network(cues), context.probe(features), hints], 1)
    pixels = torch.cat([view.image.permute(2, 0, 1), 255 * torch.stack([view.labels == UNKNOWN, plain(view)])])
    return cells[0], Matting.guide(pixels[None].float(), cues[:, 0])[0].round().byte()
