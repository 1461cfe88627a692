"""A frozen, pretrained vision transformer as a map of patch features, and a segmenter built on it."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oddlens.errors import InputError, ModelError, first_line
from oddlens.evidence import Evidence
from oddlens.models.engines import fastest_engine, running_on, speed_up
from oddlens.parts import Part

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
_MOST_INT8_PATCHES = 1024  # With more, attention takes most of the time, and int8 would only cost accuracy.


def _create_vit(name: str, pretrained: bool) -> Any:
    import timm
    from huggingface_hub import try_to_load_from_cache
    from timm.models import VisionTransformer, get_pretrained_cfg

    # Only timm's own names: a saved file must not be able to point at any repository or path.
    config = get_pretrained_cfg(name) if ":" not in name and name in timm.list_pretrained() else None
    if config is None:
        raise ModelError(f"Unknown backbone {name!r}: give a timm name with its tag, such as {DINOV2_SMALL}.")
    # Once the weights are cached, nothing asks the network.
    cached = try_to_load_from_cache(config.hf_hub_id, "model.safetensors") if config.hf_hub_id else None
    overlay = {"file": cached, "custom_load": False} if isinstance(cached, str) else None
    try:
        vit = timm.create_model(name, pretrained=pretrained, pretrained_cfg_overlay=overlay, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"Cannot fetch the backbone {config.hf_hub_id} from Hugging Face ({first_line(error)[:80]}): "
            "go online for the first use, or copy ~/.cache/huggingface from a machine that has it."
        ) from error
    if type(vit) is not VisionTransformer:
        raise ModelError(f"{name} is not a plain vision transformer: use one such as {DINOV2_SMALL}.")
    return vit


class Backbone(Part):
    """`[B,3,H,W]` to the last block's normed patch tokens, `[B,width,H/stride,W/stride]` in float32.

    The products run in 16 bits where the hardware is faster so. Set `exact` to keep float32, as an export does,
    or `allow_int8` to take 8 bits on small inputs where the hardware has no fast 16.
    """

    def __init__(self, name: str = DINOV2_SMALL, pretrained: bool = True) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.exact = self.allow_int8 = False
        self.vit = _create_vit(name, pretrained).requires_grad_(False)
        speed_up(self.vit.blocks)
        self.stride: int = self.vit.patch_embed.patch_size[0]
        self.width: int = self.vit.embed_dim
        self.heads: int = self.vit.blocks[-1].attn.attention.num_heads
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._as_map(self._tokens(inputs)[1], inputs)

    def evidence(self, inputs: Tensor) -> Evidence:
        features = self(inputs)
        return Evidence(features, features[:, :0])

    def with_salience(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and `[B,heads+1,h,w]` maps of what the class token takes the picture to be about.

        These are the log of its attention in each head of the last block, 0 if even, and then its cosine to each patch.
        """
        entering, tokens = self._tokens(inputs)
        block = self.vit.blocks[-1]
        layer, normed = block.attn.attention, block.norm1(entering)
        to_query, to_key, _ = layer.qkv.weight.chunk(3)
        query = F.linear(normed[:, 0], to_query, layer.qkv.bias[: self.width]) * layer.scale
        # The query is folded into the keys' weights, so that no key is computed twice. Their bias cancels.
        probes = query.unflatten(1, (self.heads, 1, -1)) @ to_key.unflatten(0, (self.heads, -1))
        attention = self._as_map(normed @ probes[:, :, 0].mT, inputs)
        attention = attention - attention.amax((2, 3), keepdim=True)
        attention = attention - attention.exp().mean((2, 3), keepdim=True).log()
        units = F.normalize(tokens, dim=2)
        likeness = self._as_map(units @ units[:, :1].mT, inputs)
        return self._as_map(tokens, inputs), torch.cat([attention, likeness], 1).float()

    def _tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`[B,prefix+patches,width]` as they enter the last block, and as they leave it, normed."""
        exporting = torch.compiler.is_exporting()
        if not exporting and any(side % self.stride for side in inputs.shape[2:]):
            raise InputError(f"An input of {tuple(inputs.shape[2:])} does not fit: use multiples of {self.stride}.")
        engine = torch.float32 if self.exact or exporting else self._engine(inputs)
        tokens = self._with_positions(self.vit.patch_embed.proj(inputs).float())
        with running_on(engine, inputs.device):
            for block in self.vit.blocks:
                entering, tokens = tokens, block(tokens)
        return entering, self.vit.norm(tokens).float()

    def _engine(self, inputs: Tensor) -> torch.dtype:
        patches = inputs.shape[2] * inputs.shape[3] // self.stride**2
        return fastest_engine(inputs.device, self.allow_int8 and patches <= _MOST_INT8_PATCHES)

    def _as_map(self, tokens: Tensor, inputs: Tensor) -> Tensor:
        grid = [side // self.stride for side in inputs.shape[2:]]
        return tokens[:, self.vit.num_prefix_tokens :].mT.unflatten(2, grid)

    def _with_positions(self, patches: Tensor) -> Tensor:
        """timm's token layout. Its own resizing of the positions is antialiased, which ONNX cannot repeat."""
        vit = self.vit
        placed = 0 if vit.no_embed_class else vit.num_prefix_tokens
        # Bicubic, as two products: onnxruntime takes as long to resize these channels as to run half of the blocks.
        down, across = (
            F.interpolate(torch.eye(own, device=patches.device)[None, None], (side, own), mode="bicubic")[0, 0]
            for own, side in zip(vit.patch_embed.grid_size, patches.shape[2:], strict=True)
        )
        rows = down @ vit.pos_embed[0, placed:].float().reshape(down.shape[1], -1)
        patches = patches + (across @ rows.unflatten(1, (across.shape[1], -1))).permute(2, 0, 1)
        prefix = torch.cat([token for token in (vit.cls_token, vit.reg_token) if token is not None], 1)
        prefix = prefix + vit.pos_embed[:, :placed] if placed else prefix
        return vit.norm_pre(torch.cat([prefix.expand(patches.shape[0], -1, -1), patches.flatten(2).mT], 1))


class BackboneSegmenter(Part):
    """A small trained head on a frozen backbone. Its logits are on the patch grid; its features are the backbone's."""

    def __init__(self, backbone: Backbone, classes: int, hidden: int = 256) -> None:
        super().__init__()
        self.backbone = backbone
        self.stride = backbone.stride
        self.head = nn.Sequential(nn.Conv2d(backbone.width, hidden, 1), nn.GELU(), nn.Conv2d(hidden, classes, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.evidence(inputs).logits

    def evidence(self, inputs: Tensor) -> Evidence:
        features = self.backbone(inputs)
        return Evidence(features, self.head(features))


class SalientSegmenter(BackboneSegmenter):
    """Its evidence also holds the maps of `Backbone.with_salience`, as the only one of its `layers`."""

    def evidence(self, inputs: Tensor) -> Evidence:
        features, salience = self.backbone.with_salience(inputs)
        return Evidence(features, self.head(features), (salience,))
