"""Hugging Face's Mask2Former, which classifies masks and has no logits per pixel."""

import torch
from torch import Tensor

from oddlens.adapters.base import Adapter, Output, recording, submodule
from oddlens.evidence import Evidence


class Mask2FormerAdapter(Adapter):
    """The "logits" are each class's votes: the sum over queries of class probability times mask sigmoid."""

    def run(self, inputs: Tensor) -> Output:
        with recording({"pixels": submodule(self.model, "model.pixel_level_module")}) as calls:
            result = self.model(inputs)
        classes = result.class_queries_logits.softmax(-1)[..., :-1]  # the last is "no object"
        votes = torch.einsum("bqc,bqhw->bchw", classes, result.masks_queries_logits.sigmoid())
        return Output(Evidence(calls["pixels"][1].decoder_last_hidden_state, votes), votes)
