"""Faults that users of similar tools have met. Those about metrics, boxes, exports and shards are with those parts."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import RAW, frame, frames, own_unet, python, segmenter, watching

import oddlens
from oddlens import Evidence, Sample
from oddlens.decisions import conformal_threshold
from oddlens.errors import InputError, ModelError
from oddlens.scores import NECO, Energy, Mahalanobis, make_score
from oddlens.scores.algebra import length


def random_evidence(features):
    return Evidence(features, torch.randn(len(features), 3))


@pytest.mark.parametrize("name", ["energy", "msp", "max-logit", "entropy", "sml", "rba", "semantic-energy"])
def test_flat_logits_rank_above_confident_ones(name):
    normal = 10 * torch.eye(3).repeat(20, 1) + torch.randn(60, 3)
    score, logits = make_score(name), torch.tensor([[10.0, 0, 0], [0, 0, 0]])
    score.fit(Sample.of(Evidence(normal, normal)))
    confident, flat = score(Evidence(logits, logits))
    assert flat > confident


@pytest.mark.parametrize("levels", [(0, 10), (10, 0)])
def test_the_fit_sees_every_image(levels):
    model = nn.Sequential(nn.Identity(), nn.Conv2d(3, 2, 1))
    batches = [level + 0.01 * torch.randn(1, 3, 16, 16) for level in levels for _ in range(50)]
    monitor = oddlens.Monitor(model, "neco", sample_size=2000).fit(batches)
    assert monitor.scores["neco"].mean.flatten().tolist() == pytest.approx([5] * 3, abs=0.3)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("flaw", ["dead", "duplicated", "few rows"])
def test_a_singular_covariance_gives_finite_distances(flaw, normalise):
    features = torch.randn(5 if flaw == "few rows" else 200, 16)
    features[:, 0] = {"dead": 0, "duplicated": features[:, 1], "few rows": features[:, 0]}[flaw]
    score = Mahalanobis(normalise)
    score.fit(Sample.of(random_evidence(features)))
    distances = score(random_evidence(torch.cat([features, torch.randn(9, 16)])))
    assert distances.isfinite().all() and (distances >= 0).all()


@pytest.mark.parametrize("spanned", [16, 8])
def test_a_subspace_that_is_everything_is_refused(spanned):
    features = torch.randn(200, spanned).repeat(1, 16 // spanned)
    with pytest.raises(InputError, match=f"Cannot keep {spanned} principal components"):
        NECO(spanned).fit(Sample.of(random_evidence(features)))


def test_half_precision_does_not_overflow():
    logits = torch.tensor([[1000, 0]], dtype=torch.float16)
    assert Energy()(Evidence(logits, logits)).item() == -1000

    class SquaredNorm(oddlens.Score):
        @oddlens.scores.pointwise
        def forward(self, evidence):
            return length(evidence.features) ** 2

    assert SquaredNorm()(Evidence(torch.full((1, 256), 20, dtype=torch.float16), logits)).item() == 102_400


def test_nan_never_reads_as_all_clear():
    monitor, inputs = watching(), torch.rand(2, 3, 8, 8)
    inputs[1, 0, 3, 3] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        monitor(inputs)
    with pytest.raises(ModelError, match="NaN"):
        oddlens.Monitor(segmenter()).fit([inputs])
    # This score never reads the logits.
    monitor.model[-1].bias.data[0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        monitor(frame())


def test_a_model_in_train_mode_gives_steady_maps_and_is_left_alone():
    model = nn.Sequential(*segmenter()[:3], nn.Dropout2d(0.5), segmenter()[3]).train()
    model[0].eval()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    monitor, (a, b) = watching(model, "hybrid"), (frame(50), frame(51) // 2)
    torch.testing.assert_close(monitor([a, b]).score[0], monitor(a).score[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(monitor([b, a]).score[1], monitor(a).score[0], atol=1e-3, rtol=0)
    assert [layer.training for layer in (model, *model)] == [True, False, True, True, True, True]
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_probabilities_are_not_taken_for_logits(ending):
    inputs = torch.randn(2, 3, 8, 8)
    monitor = oddlens.Monitor(nn.Sequential(segmenter(), ending), "energy").fit([inputs])
    torch.testing.assert_close(monitor(inputs).score, -segmenter()(inputs).logsumexp(1))


def test_a_one_channel_sigmoid_model_is_most_unusual_where_it_is_unsure():
    inputs, model = torch.randn(2, 3, 8, 8), segmenter(classes=1)
    result = oddlens.Monitor(nn.Sequential(model, nn.Sigmoid()), "max-logit").fit([inputs])(inputs)
    torch.testing.assert_close(result.score, -model(inputs)[:, 0].abs() / 2)
    assert result.prediction.equal((model(inputs)[:, 0] > 0).long())


def test_the_threshold_comes_from_normals_only():
    scores = torch.arange(1.0, 1001)
    assert 5 <= (scores > conformal_threshold(scores, 0.01, "frame")).sum() <= 10
    for level in (0.0, 3.0, -3.0):
        assert not level > conformal_threshold(torch.full((200,), level), 0.01, "frame")
    with pytest.raises(InputError, match="at least 99 normal frames"):
        watching().calibrate(frames(range(20)), 0.01)


def test_the_default_budget_is_per_frame_and_holds_on_fresh_frames():
    monitor, size = watching(), (16, 16)
    normal, fresh = np.stack(frames(range(100, 1100), size)), np.stack(frames(range(2000, 5000), size))
    assert 0.03 < monitor.calibrate(normal, 0.05)(fresh).alarm.float().mean() < 0.07
    result = monitor.calibrate(normal, 0.05, per="pixel")(fresh)
    assert (result.score > monitor.decision.threshold).float().mean() == pytest.approx(0.05, abs=0.003)
    assert result.alarm.all()


class NeedsMultiples(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = segmenter()

    def forward(self, inputs):
        assert inputs.shape[2] % 32 == 0 and inputs.shape[3] % 32 == 0
        return self.inner(inputs)


@pytest.mark.parametrize("as_float", [False, True])
def test_the_map_and_the_box_land_on_the_square(as_float):
    monitor, picture = watching(NeedsMultiples(), preprocess=RAW), frame(5, (70, 100), square=(80, 10, 90, 20))
    result = monitor(torch.from_numpy(picture).permute(2, 0, 1)[None] / 255 if as_float else picture)
    [[found]] = monitor.objects(result)
    assert result.score.shape == result.prediction.shape == (1, 70, 100)
    assert found.box == pytest.approx((80, 10, 90, 20), abs=1)


def test_a_saved_monitor_gives_the_same_maps_in_a_new_process_until_a_weight_changes(tmp_path):
    monitor = watching(own_unet(), "hybrid")
    monitor.save(tmp_path / "m.safetensors")
    np.save(tmp_path / "in.npy", frame(77))
    python(
        "-c",
        "import oddlens, numpy as n; n.save('out', oddlens.load('m.safetensors')(n.load('in.npy')).score)",
        cwd=tmp_path,
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), monitor(frame(77)).score, atol=1e-5)
    monitor.model.head.weight.data[0, 0] += 1e-4
    with pytest.raises(ModelError, match="other weights"):
        oddlens.load(tmp_path / "m.safetensors", monitor.model)
