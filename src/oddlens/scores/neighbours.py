"""The largest cosines between unit-length queries and a bank of unit-length rows."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from oddlens.packed import Int8Matrix, multiplies_bytes
from oddlens.products import project, suits_onednn

_TILE_COSINES = 6_500_000  # few enough for the allocator to reuse their memory
_BANK_PART = 12_800
# Below these, making the 8-bit copy and checking its shortlists cost more than they save.
_LEAST_QUERIES, _LEAST_WIDTH, _LEAST_ROWS, _LEAST_ROWS_A_CANDIDATE = 3000, 256, 8192, 300
# A rounding error lies within half a step, evenly. A sum of them is allowed five standard deviations.
_MARGIN = 5 / math.sqrt(12)


def largest_cosines(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """From `[B,D,P]` and `[N,D]` to `[B,P,k]`, in falling order."""
    groups = _group_count(len(bank), k)
    parts = (project(part, queries).mT for part in bank.split(groups * max(1, _BANK_PART // groups)))
    if k == 1:
        return torch.stack([part.amax(2) for part in parts]).amax(0)[..., None]
    return _from_best_groups(list(parts), groups, k)[0].topk(k).values


def _group_count(rows: int, k: int) -> int:
    return 64 * math.ceil(math.sqrt(k * rows) / 64)  # `amax` is fast on multiples of 64


def _from_best_groups(parts: Sequence[Tensor], groups: int, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of `[B,P,N]` lie in the k groups with the largest maxima: their members, and those groups."""
    padded = (F.pad(part, (0, gap), value=-2.0) if (gap := -part.shape[2] % groups) else part for part in parts)
    grouped = [part.unflatten(2, (-1, groups)) for part in padded]
    best = torch.stack([part.amax(2) for part in grouped]).amax(0).topk(k, sorted=False).indices
    members = [part.gather(3, best[:, :, None].expand(-1, -1, part.shape[2], -1)).flatten(2) for part in grouped]
    return torch.cat(members, 2), best


def worth_screening(queries: Tensor, bank: Tensor, k: int) -> bool:
    """Whether `screened_cosines` can take `[B,D,...]`, and is the faster way."""
    if not (suits_onednn(queries, bank) and queries.is_cpu and multiplies_bytes()):
        return False
    large = len(bank) >= max(_LEAST_ROWS, _LEAST_ROWS_A_CANDIDATE * _shortlist(k)) and bank.shape[1] >= _LEAST_WIDTH
    return large and queries[:, 0].numel() >= _LEAST_QUERIES and bool(queries.sum(dtype=torch.float32).isfinite())


def screened_cosines(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """`largest_cosines`, from `[P,D]` to `[P,k]`.

    Products in 8 bits, which are four times as fast, draw up a shortlist, and only its cosines are worked out in
    float32. A query whose shortlist may have missed a row is searched again in full.
    """
    tile, shortlist = max(1, _TILE_COSINES // len(bank) // 64) * 64, _shortlist(k)
    rough = _RoughBank(bank, _group_count(len(bank), shortlist))
    largest, sure = queries.new_empty(len(queries), k), torch.zeros(len(queries), dtype=torch.bool)
    for start in range(0, len(queries), tile):
        here = slice(start, start + tile)
        ceilings, listed = rough.candidates(queries[here], shortlist)
        cosines = _paired_products(queries[here], bank, listed.clamp_max(len(bank) - 1))  # NaN can list the padding
        largest[here] = cosines.topk(k).values
        sure[here] = (largest[here, -1] >= ceilings.amin(1)) & (cosines <= ceilings + 1e-6).all(1)
        if sure[: here.stop].float().mean() < 0.4:  # neighbours too close to tell apart in 8 bits
            break
    for doubtful in (~sure).nonzero()[:, 0].split(256):
        largest[doubtful] = largest_cosines(queries[doubtful].T[None], bank, k)[0]
    return largest


def _shortlist(k: int) -> int:
    return k + 4 + 4 * math.isqrt(k)


class _RoughBank:
    """The bank less its mean, in 8 bits, and padded to a multiple of `groups` rows."""

    def __init__(self, bank: Tensor, groups: int) -> None:
        self.mean, self.groups = bank.mean(0), groups
        padding, facts = -len(bank) % groups, []

        def centred_blocks() -> Iterator[Tensor]:
            for block in bank.split(1024):
                centred = block - self.mean
                facts.append(torch.stack([centred.norm(dim=1), centred @ self.mean]))
                yield centred
            yield bank.new_zeros(padding, bank.shape[1])

        self.matrix = Int8Matrix(centred_blocks())
        self.lengths, self.offsets = F.pad(torch.cat(facts, 1), (0, padding))
        self.offsets[len(bank) :] = -4  # below any row's

    def candidates(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The `count` highest ceilings on each query's cosines, and the rows that have them."""
        centred = queries - self.mean
        span = float(centred.min()), float(centred.max())
        errors = self.matrix.steps * centred.norm(dim=1).max(), self.lengths * self.matrix.step_over(span)
        rough = self.matrix.times(centred, span, self.offsets + _MARGIN * torch.hypot(*errors))
        members, groups = _from_best_groups([rough[None]], self.groups, count)
        ceilings, places = members[0].topk(count, sorted=False)
        rows = places // count * self.groups + groups[0].gather(1, places % count)
        return ceilings + queries @ self.mean[:, None], rows


def _paired_products(rows: Tensor, bank: Tensor, listed: Tensor) -> Tensor:
    """`rows[i] @ bank[listed[i,j]]`. An embedding bag's gradient is just that, with no copy of the listed rows."""
    owners = torch.arange(len(rows)).repeat_interleave(listed.shape[1])
    starts = torch.arange(0, listed.numel(), listed.shape[1])
    products = torch.ops.aten._embedding_bag_per_sample_weights_backward(
        rows, bank, listed.flatten(), starts, owners, 0
    )
    return products.view_as(listed)
