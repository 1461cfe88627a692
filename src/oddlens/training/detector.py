"""Training a Faster R-CNN over its frozen backbone, and fine-tuning only its classification head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.models.detection.image_list import ImageList

from oddlens.data.splits import Boxes, Split
from oddlens.distributed import gather, shard
from oddlens.errors import InputError, import_extra
from oddlens.evidence import UNKNOWN, Evidence
from oddlens.metrics.detection import mean_average_precision
from oddlens.models import BackboneDetector, Checkpoint, TorchvisionDetector
from oddlens.progress import track
from oddlens.training import examples
from oddlens.training.features import backbone_features
from oddlens.training.job import Job, starting_point
from oddlens.training.schema import Recipe
from oddlens.training.sharing import own_share, total
from oddlens.training.supervised import RowJob, joint_cross_entropy

# mAP by convention counts boxes of low confidence too.
_MAP_THRESHOLD = 0.05


@dataclass
class Scene:
    """A picture at the model's input size, with its known boxes, and its features where they are worth keeping."""

    frame: Tensor
    boxes: Tensor
    labels: Tensor
    scale: Tensor
    features: Tensor | None = None

    def mirrored(self) -> "Scene":
        left, top, right, bottom = self.boxes.T
        width = self.frame.shape[1]
        return Scene(
            self.frame.flip(1), torch.stack([width - right, top, width - left, bottom], 1), self.labels, self.scale
        )


def _read_scenes(job: Job, split: Split, limit: int | None = None, flip: bool = False) -> list[Scene]:
    scenes = []
    for example in examples.read(split, Boxes, limit):
        assert isinstance(example.labels, Boxes)
        frame = examples.resized(example.image, job.checkpoint.preprocess)
        scale = torch.tensor([frame.shape[axis] / example.image.shape[axis] for axis in (1, 0, 1, 0)])
        boxes, labels = torch.tensor(example.labels.boxes).float() * scale, torch.tensor(example.labels.labels).long()
        usable = (labels >= 0) & ~torch.tensor(example.labels.ignored) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        scenes.append(Scene(frame, boxes[usable], labels[usable], scale))
    scenes += [scene.mirrored() for scene in scenes if flip]
    # A feature pyramid is tens of megabytes a picture, so only the transformer's single map is kept.
    if isinstance(job.model, BackboneDetector):
        for scene, features in zip(scenes, backbone_features(job, [s.frame[None] for s in scenes]), strict=True):
            scene.features = features
    return scenes


def _inputs(job: Job, scene: Scene) -> tuple[ImageList, dict[str, Tensor], list[dict[str, Tensor]]]:
    """What torchvision's proposal network and heads take: the image's shape, its feature maps, and the truth."""
    targets = [{"boxes": scene.boxes.to(job.device), "labels": scene.labels.to(job.device) + 1}]
    if scene.features is not None:
        shape = ImageList(scene.frame.permute(2, 0, 1)[None], [scene.frame.shape[:2]])
        return shape, {"0": scene.features.to(job.device).float()}, targets
    with torch.no_grad():
        images, _ = job.model.detector.transform(list(job.checkpoint.preprocess(scene.frame[None].to(job.device))))
        return images, job.model.backbone(images.tensors), targets


def _measure(job: Job, test: Split | None) -> dict[str, float]:
    assert test is not None
    detector, found = job.model.detector, {}
    threshold, detector.roi_heads.score_thresh = detector.roi_heads.score_thresh, _MAP_THRESHOLD
    for place, scene in track(list(shard(_read_scenes(job, test))), "Testing"):
        images, features, _ = _inputs(job, scene)
        (boxes,), _ = detector.roi_heads(features, detector.rpn(images, features)[0], images.image_sizes)
        boxes = {name: values.cpu() for name, values in boxes.items()}
        found[place] = boxes | {"boxes": boxes["boxes"] / scene.scale, "labels": boxes["labels"] - 1}
    detector.roi_heads.score_thresh = threshold
    found = {place: boxes for part in gather(found) for place, boxes in part.items()}
    truth = [vars(entry.read_labels()) for entry in test.entries]
    return mean_average_precision([found[place] for place in range(len(test))], truth)


class DetectorJob(Job):
    """Trains the proposal network and the box heads. `batch_size` counts pictures."""

    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        if recipe.losses:
            raise InputError("A detector's [losses] act on its classification head: set `head_only = true`.")
        self.scenes, self.test = _read_scenes(self, train, recipe.data.limit, recipe.data.flip), test
        self.examples = len(self.scenes)

    def forward(self, step: int) -> Tensor:
        chosen = self.draw(self.examples, self.recipe.batch_size, step)
        seeds = torch.randint(2**31, chosen.shape)
        losses = []
        for number, seed in own_share(torch.stack([chosen, seeds], 1)).tolist():
            # A picture's anchors and proposals are sampled alike on whichever process gets it.
            torch.manual_seed(seed)
            images, features, targets = _inputs(self, self.scenes[number])
            with self.mixed_precision():
                proposals, proposal_losses = self.model.detector.rpn(images, features, targets)
                _, box_losses = self.model.detector.roi_heads(features, proposals, images.image_sizes, targets)
            losses += [*proposal_losses.values(), *box_losses.values()]
        return total(torch.stack(losses).float().sum()) / len(chosen)

    def measure(self) -> dict[str, float]:
        return _measure(self, self.test)


class DetectorHeadJob(RowJob):
    """Trains only the last classification layer, with the proposals that match no object as outliers.

    The layers before it also feed the box regression, so they stay as they are, and their output is cached.
    """

    has_own_outliers = True

    def __init__(self, recipe: Recipe, start: Checkpoint, device: torch.device, train: Split, test: Split | None):
        super().__init__(recipe, start, device)
        self.test = test
        self.model.eval().requires_grad_(False)
        self.last_layer.requires_grad_(True)
        scenes = _read_scenes(self, train, recipe.data.limit, recipe.data.flip)
        own = {place: self._proposal_rows(scene, place) for place, scene in track(list(shard(scenes)), "Proposing")}
        rows = {place: pair for part in gather(own) for place, pair in part.items()}
        features, labels = (torch.cat([rows[place][column] for place in range(len(scenes))]) for column in (0, 1))
        self.load(features, torch.where(labels > 0, labels - 1, UNKNOWN)[:, None])

    @property
    def last_layer(self) -> Any:
        return self.model.detector.roi_heads.box_predictor.cls_score

    @torch.no_grad()
    def _proposal_rows(self, scene: Scene, place: int) -> tuple[Tensor, Tensor]:
        detector, heads = self.model.detector, self.model.detector.roi_heads
        images, features, targets = _inputs(self, scene)
        with torch.random.fork_rng([]), self.mixed_precision():
            torch.manual_seed(place)
            proposals, _, (labels,), _ = heads.select_training_samples(detector.rpn(images, features)[0], targets)
            rows = heads.box_head(heads.box_roi_pool(features, proposals, images.image_sizes))
        return rows.half().cpu(), labels.cpu()

    def classify(self, features: Tensor) -> Tensor:
        """Without the background's logit, as scores see it."""
        return self.last_layer(features)[:, 1:]

    def cross_entropy(self, evidence: Evidence, labels: Tensor) -> Tensor:
        weights = F.pad(self.class_weights, (1, 0), value=1.0)
        return joint_cross_entropy(self.last_layer(evidence.features), (labels + 1).clamp_min(0), weights)

    def measure(self) -> dict[str, float]:
        return _measure(self, self.test)


def make_job(recipe: Recipe, device: torch.device) -> Job:
    if recipe.data.test:
        import_extra("pycocotools", "detection")
    train, test = examples.open_data(recipe.data, "boxes")
    start = starting_point(recipe, (BackboneDetector, TorchvisionDetector), tuple(train.class_names))
    return (DetectorHeadJob if recipe.head_only else DetectorJob)(recipe, start, device, train, test)
