"""What a bounded sample of the evaluated features shows: their geometry, neural collapse, and the hybrid's settings."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oddlens.errors import InputError
from oddlens.evidence import Evidence
from oddlens.metrics import ood_metrics
from oddlens.metrics.collapse import neural_collapse
from oddlens.metrics.resampling import MEASURES
from oddlens.monitor import Monitor
from oddlens.sample import Sample
from oddlens.scores import NECO, Energy, Score, Standardized, Weighted, standardized

ROWS = 16_384
_DRAWN = 2000
_ALPHAS = np.arange(11) / 10
_RANKS = (2, 4, 8, 16, 24, 32, 64, 128)
# The pseudo-inverses take seconds beyond this.
_WIDEST = 2048


@dataclass(frozen=True)
class Geometry:
    """`planes` maps a pair of axis names to points `[n,2]`: first the normal rows, with `labels`, then the unknown."""

    labels: np.ndarray
    planes: dict[tuple[str, str], np.ndarray]


def geometry(normal: Sample, unknown: Mapping[str, Evidence]) -> Geometry:
    share = _DRAWN // (2 * max(1, len(unknown)))
    rows = Evidence.cat([normal.evidence[:_DRAWN], *(each[:share] for each in unknown.values())])
    labels = normal.labels[:_DRAWN]
    planes = {("feature component 1", "feature component 2"): _plane(rows.features, len(labels))}
    if rows.logits.shape[1] > 1:
        planes["logit component 1", "logit component 2"] = _plane(rows.logits, len(labels))
        try:
            neco = NECO()
            neco.fit(normal)
            planes["share in the principal subspace", "energy"] = torch.stack([-neco(rows), Energy()(rows)], 1).numpy()
        except InputError:  # features that span one dimension have no subspace to draw
            pass
    return Geometry(labels.numpy(), planes)


def _plane(rows: Tensor, normals: int) -> np.ndarray:
    """On the first two principal components of the normal rows."""
    centred = rows - rows[:normals].mean(0)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        axes = torch.svd_lowrank(centred[:normals], min(8, normals, rows.shape[1]), niter=4)[2]
    return (centred @ axes[:, [0, min(1, axes.shape[1] - 1)]]).numpy()


def collapse(normal: Sample) -> dict[str, float] | None:
    evidence = normal.evidence
    if not evidence.logits.shape[1] or evidence.features.shape[1] > _WIDEST or len(normal.labels.unique()) < 2:
        return None
    return asdict(neural_collapse(evidence.features, evidence.logits, normal.labels))


def sweep(monitor: Monitor, normal: Sample, unknown: Mapping[str, Evidence]) -> list[dict[str, Any]]:
    """The unrefined hybrid at each rank and alpha, fitted as the monitor was, and measured on the sampled rows."""
    found = []
    for rank, terms in _hybrid_terms(monitor) if unknown else ():
        normals, *unknowns = (
            torch.stack([term(rows) for term in terms], 1) for rows in (normal.evidence, *unknown.values())
        )
        for alpha in _ALPHAS.tolist():
            for name, own in zip(unknown, unknowns, strict=True):
                scores = torch.cat([normals, own]) @ torch.tensor([alpha, 1 - alpha])
                metrics = ood_metrics(scores, torch.arange(len(scores)) >= len(normals))
                # AP is left out: it depends on the share of unknowns, which sampling changes.
                measured = {key: getattr(metrics, key) for key in MEASURES if key != "ap"}
                found.append({"set": name, "rank": rank, "alpha": alpha, **measured})
    return found


def _hybrid_terms(monitor: Monitor) -> Iterator[tuple[int, list[Score]]]:
    """Standardised NECO and energy. A saved monitor has no fitting rows left, so it offers its own rank alone."""
    fitted = (part for score in monitor.scores.values() for part in score.modules() if _is_hybrid(part))
    hybrid: Any = next(fitted, None)
    if hybrid is None:
        return
    own_rank = len(hybrid.scores[0].score.basis)
    if monitor.sample is None:
        yield own_rank, list(copy.deepcopy(hybrid).cpu().scores)
        return
    sample = Sample.of(monitor.sample.evidence[:ROWS])
    energy = standardized(Energy(hybrid.scores[1].score.temperature))
    energy.fit(sample)
    for rank in sorted({*_RANKS, own_rank}):
        neco = standardized(NECO(rank))
        try:
            neco.fit(sample)
        except InputError:  # the features span no more dimensions
            return
        yield rank, [neco, energy]


def _is_hybrid(score: object) -> bool:
    terms = score.scores if isinstance(score, Weighted) else ()
    return [type(term.score) if isinstance(term, Standardized) else None for term in terms] == [NECO, Energy]
