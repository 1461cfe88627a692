"""Jobs whose loss is cross-entropy plus the recipe's [losses], on images, pixels or cached rows."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError, unknown_name
from oddlens.evidence import UNKNOWN, VOID, Evidence
from oddlens.losses import LOSSES, LogitNorm, Loss
from oddlens.models.checkpoint import Checkpoint
from oddlens.training.job import Job
from oddlens.training.schema import Recipe, construct
from oddlens.training.sharing import joined, own_share, total

# The [losses] see this many random pixels of each frame. Cross-entropy sees them all.
PIXELS_PER_FRAME = 2048
# Margins and centres start from this many batches of the starting model.
STARTING_BATCHES = 12


class SupervisedJob(Job):
    has_own_outliers = False

    def __init__(self, recipe: Recipe, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(recipe, checkpoint, device)
        self.losses, self.weights = nn.ModuleList(), []
        for name, table in recipe.losses.items():
            if name not in LOSSES:
                raise unknown_name("loss", name, LOSSES)
            if LOSSES[name].needs_outliers and recipe.outliers is None and not self.has_own_outliers:
                raise InputError(f"The loss {name} needs outliers: add [outliers] with a `path`.")
            self.weights.append(table.weight)
            self.losses.append(construct(LOSSES[name], table.model_extra or {}, f"losses.{name}", head=self.classify))
        self.uses_outliers = any(LOSSES[name].needs_outliers for name in recipe.losses)
        classes = len(checkpoint.class_names) - (recipe.task == "detector")  # the background is no class
        self.class_weights = torch.ones(classes, device=device)

    @abstractmethod
    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        """The joint batch's inputs and labels, on the CPU."""

    @abstractmethod
    def evidence(self, inputs: Tensor) -> Evidence:
        """Run the model on some of a batch's inputs, already on the device."""

    def classify(self, features: Tensor) -> Tensor:
        """The logits of feature rows `[N,D]`."""
        head = self.model.head
        if any(isinstance(layer, nn.Conv2d) for layer in head.modules()):
            return head(features[None, :, None].permute(0, 3, 1, 2))[0, :, :, 0].T
        return head(features)

    def begin(self, labels: Tensor) -> None:
        """Once the data is loaded: weigh the classes, and fit the losses to the starting model."""
        if not (labels >= 0).any():
            raise InputError(f"Nothing in {self.recipe.data.train} is labelled with a class: check its labels.")
        if self.recipe.data.balance_classes:
            parts = [part[part >= 0].bincount(minlength=len(self.class_weights)) for part in labels.split(64)]
            counts = torch.stack(parts).sum(0)
            self.class_weights = 1 / (1.02 + counts / counts.sum()).log().to(self.device)
        if not self.losses:
            return
        self.eval()
        with torch.no_grad():
            batches = [self._rows(*self._run(step)) for step in range(STARTING_BATCHES)]
        for loss in self.losses:
            assert isinstance(loss, Loss)
            loss.fit(Evidence.cat([rows for rows, _ in batches]), torch.cat([labels for _, labels in batches]))

    def _run(self, step: int) -> tuple[Evidence, Tensor]:
        inputs, labels = (own_share(tensor).to(self.device) for tensor in self.batch(step))
        with self.mixed_precision():
            return self.evidence(inputs), labels.long()

    def _rows(self, evidence: Evidence, labels: Tensor) -> tuple[Evidence, Tensor]:
        """The joint batch's rows, the same on every process."""
        if labels.ndim > 1:
            chosen = torch.randperm(labels[0].numel())[:PIXELS_PER_FRAME]
            evidence = evidence.map(lambda tensor: tensor.flatten(2)[:, :, chosen]).rows()
            labels = labels.flatten(1)[:, chosen].flatten()
        return evidence.map(lambda tensor: joined(tensor.float())), joined(labels)

    def cross_entropy(self, evidence: Evidence, labels: Tensor) -> Tensor:
        return joint_cross_entropy(evidence.logits, labels.clamp_min(VOID), self.class_weights)

    def forward(self, step: int) -> Tensor:
        evidence, labels = self._run(step)
        replaced = any(isinstance(loss, LogitNorm) for loss in self.losses)
        terms = [] if replaced else [self.cross_entropy(evidence, labels)]
        if self.losses:
            rows = self._rows(evidence, labels)
            terms += [weight * loss(*rows) for weight, loss in zip(self.weights, self.losses, strict=True)]
        return torch.stack(terms).sum()


def joint_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over every process's labels."""
    summed = F.cross_entropy(logits.float(), labels, weights, ignore_index=VOID, reduction="sum")
    return total(summed) / total(weights[labels[labels >= 0]].sum()).clamp_min(1e-12)


class RowJob(SupervisedJob):
    """Trains a head on rows of cached features. `batch_size` counts rows.

    A row may have several labels, such as those of a patch's pixels. Each step draws one, which on average is
    cross-entropy with soft labels.
    """

    def load(self, features: Tensor, labels: Tensor) -> None:
        """`features [N,D]` and `labels [N,choices]`. Rows that are mostly UNKNOWN are the outliers."""
        self.features, self.labels = features, labels
        outlying = (labels == UNKNOWN).float().mean(1) > 0.5
        self.normal = (~outlying & (labels >= 0).any(1)).nonzero()[:, 0]
        self.outlying = outlying.nonzero()[:, 0]
        if self.uses_outliers and not len(self.outlying):
            raise InputError("No outlier covers a whole patch: raise outliers.paste_share, or use larger frames.")
        self.examples = len(self.normal)
        self.begin(labels)

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        chosen = self.normal[self.draw(len(self.normal), self.recipe.batch_size, step)]
        if self.uses_outliers or self.has_own_outliers:
            outliers = self.outlying[self.draw(len(self.outlying), self.recipe.outlier_batch_size, step)]
            chosen = torch.cat([chosen, outliers])
        return self.features[chosen], self.labels[chosen, torch.randint(self.labels.shape[1], chosen.shape)]

    def evidence(self, inputs: Tensor) -> Evidence:
        features = inputs.float()
        return Evidence(features, self.classify(features))
