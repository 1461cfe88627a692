"""A frozen backbone's features, computed once."""

import hashlib
import json
from collections.abc import Sequence

import torch
from torch import Tensor

from oddlens.distributed import gather, shard
from oddlens.files import read_tensors, write_tensors
from oddlens.models.backbone import Backbone
from oddlens.progress import track
from oddlens.training.job import Job


def backbone_features(job: Job, batches: Sequence[Tensor], pool: bool = False) -> list[Tensor]:
    """For each uint8 batch `[B,H,W,3]`, its float16 map `[B,D,h,w]`, or with `pool` that map's mean `[B,D]`.

    The processes share the work. With a `cache` folder in the recipe, later runs read the results from there.
    """
    backbone, preprocess = job.model.backbone, job.checkpoint.preprocess
    assert isinstance(backbone, Backbone)
    # An untrained backbone's name says nothing about its weights.
    cache = job.recipe.cache if backbone.pretrained else None
    settings = json.dumps([backbone.config(), preprocess.model_dump(), pool])

    def features_of(frames: Tensor) -> Tensor:
        key = hashlib.sha256(f"{settings}{tuple(frames.shape)}".encode() + frames.numpy().tobytes()).hexdigest()
        if cache and (cache / key).is_file():
            return read_tensors(cache / key, "feature cache")[1]["features"]
        with torch.no_grad():
            features = backbone(preprocess(frames.to(job.device)))
        features = (features.mean((2, 3)) if pool else features).half().cpu()
        if cache:
            write_tensors(cache / key, "feature cache", {}, {"features": features})
        return features

    own = {place: features_of(frames) for place, frames in track(list(shard(batches)), "Running the backbone")}
    every = {place: features for part in gather(own) for place, features in part.items()}
    return [every[place] for place in range(len(batches))]
