"""Each engine of the frozen backbone, against timm's own layers in float64."""

import copy

import pytest
import timm
import torch

from oddlens import packed
from oddlens.models.engines import fastest_engine, running_on, speed_up

CPU = torch.device("cpu")
ERRORS = {torch.float32: 1e-5, torch.bfloat16: 0.02, torch.int8: 0.06}
AVAILABLE = {torch.float32: True, torch.bfloat16: packed.multiplies_bfloat16(), torch.int8: packed.multiplies_bytes()}


@pytest.fixture(params=ERRORS, ids=str)
def engine(request):
    if not AVAILABLE[request.param]:
        pytest.skip("this CPU lacks the instructions")
    return request.param


def twins(sharpness=1.0):
    """The same blocks, sped up and as timm has them. `sharpness` scales the first one's attention logits."""
    torch.manual_seed(0)
    blocks = timm.models.VisionTransformer(embed_dim=64, depth=2, num_heads=2, init_values=1.0).blocks
    for weight in blocks.requires_grad_(False).eval().parameters():
        weight += 0.1 * torch.randn_like(weight)
    blocks[0].attn.qkv.weight[:64] *= sharpness
    plain = copy.deepcopy(blocks).double()
    speed_up(blocks)
    return blocks, plain


def run(blocks, engine, tokens):
    with running_on(engine, CPU):
        return blocks(tokens)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(("count", "sharpness"), [(1, 1), (70, 1), (1200, 1), (70, 0), (70, 40)])
def test_an_engine_equals_timm(engine, count, sharpness):
    blocks, plain = twins(sharpness)
    tokens = torch.randn(2, count, 64)
    found = run(blocks, engine, tokens)
    # A softmax that is nearly an argmax magnifies any rounding.
    assert error(found, plain(tokens.double())) < ERRORS[engine] * (4 if sharpness > 1 else 1)
    assert error(run(blocks, engine, tokens[1:]), found[1:]) < ERRORS[engine] / 10


def test_an_engine_follows_new_weights_and_survives_a_copy(engine):
    blocks, plain = twins()
    tokens = torch.randn(1, 70, 64)
    with torch.inference_mode():
        run(blocks, engine, tokens)
    for each in (blocks, plain):
        each[1].mlp.fc2.weight[1:] *= -3
        each[0].mlp.fc1.weight.data.neg_()
    for each in (blocks, copy.deepcopy(blocks)):
        assert error(run(each, engine, tokens), plain(tokens.double())) < ERRORS[engine]


def test_an_engine_passes_on_gradients_and_faults(engine):
    blocks, plain = twins()
    tokens = torch.randn(1, 70, 64, requires_grad=True)
    found, expected = (
        torch.autograd.grad(output.square().sum(), tokens)[0]
        for output in (run(blocks, engine, tokens), plain(tokens.double()))
    )
    assert error(found, expected) < 2 * ERRORS[engine]
    assert run(blocks, engine, tokens.detach().index_fill(1, torch.tensor(3), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("features", "usual", "built_in"),
    [
        (["avx512_bf16", "avx512_vnni"], torch.bfloat16, torch.bfloat16),
        (["avx_vnni"], torch.float32, torch.int8),
        ([], torch.float32, torch.float32),
    ],
)
def test_the_engine_follows_the_processor(monkeypatch, features, usual, built_in):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert (fastest_engine(CPU), fastest_engine(CPU, allow_int8=True)) == (usual, built_in)
