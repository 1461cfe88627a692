import numpy as np
import pytest
import torch
from evaluation_toys import arrays, classifier, fitted, oracle, scenes, segmenter
from scipy.stats import entropy
from torch import nn
from torch.nn import functional as F

from oddlens import Monitor
from oddlens.data.splits import Entry, Split
from oddlens.errors import InputError, ModelError
from oddlens.evaluation import ODIN, Ensemble, MCDropout, evaluate, fit_temperatures
from oddlens.evaluation.temperature import colours_on
from oddlens.evidence import UNKNOWN

DATA = scenes(3)
IMAGES, LABELS = arrays(DATA)
PICTURES = torch.from_numpy(IMAGES)


def test_an_ensemble_is_measured_beside_the_monitor():
    members = [Monitor(segmenter(seed)) for seed in range(3)]
    found = evaluate(fitted(), DATA, baselines=[Ensemble(members)])
    with torch.no_grad():
        draws = np.stack([each.model(each.preprocess(PICTURES)).double().softmax(1) for each in members])
    predictive = entropy(draws.mean(0), axis=1)
    expected = {
        "ensemble-entropy": predictive,
        "ensemble-mutual-information": predictive - entropy(draws, axis=2).mean(0),
    }
    for name, score in expected.items():
        wanted = oracle(score[LABELS >= 0], score[LABELS == UNKNOWN])
        assert {key: found.scores[name][key] for key in wanted} == pytest.approx(wanted, abs=1e-3)
        assert found.scores[name]["passes"] == 3
    right = draws.mean(0).argmax(1)[LABELS >= 0] == LABELS[LABELS >= 0]
    assert found.results["predictors"]["ensemble"]["accuracy"] == pytest.approx(right.mean())


def test_mc_dropout_equals_a_plain_loop_and_leaves_the_model_alone():
    monitor = Monitor(segmenter().insert(1, nn.BatchNorm2d(8)).train())
    baseline, state = MCDropout(monitor, 500), torch.get_rng_state()
    with torch.no_grad():
        together, alone = baseline(PICTURES).scores, baseline(PICTURES[2:]).scores
        assert torch.get_rng_state().equal(state) and all(part.training for part in monitor.model.modules())
        assert monitor.model[1].num_batches_tracked == 0
        monitor.model.eval()[3].train()
        draws = monitor.model(monitor.preprocess(PICTURES[2:]).expand(2000, -1, -1, -1)).softmax(1)
    assert all(alone[name][0].equal(together[name][2]) for name in alone)
    information = entropy(draws.mean(0)) - entropy(draws, axis=1).mean(0)
    assert alone["mc-dropout-500-mutual-information"].mean() == pytest.approx(information.mean(), rel=0.15)


def test_odin_ranks_as_pytorch_oods_does():
    peer = pytest.importorskip("pytorch_ood.detector")
    monitor = Monitor(classifier())
    pictures = torch.randint(255, (12, 1, 1, 3), dtype=torch.uint8).expand(-1, 8, 8, -1)
    with torch.no_grad():
        ours = ODIN(monitor, temperature=10, step=0.3)(pictures).scores["odin"]
    assert all(weight.grad is None for weight in monitor.model.parameters())
    inputs = peer.odin_preprocessing(monitor.model, monitor.preprocess(pictures), eps=0.3, temperature=10)
    assert torch.allclose(torch.sigmoid(-ours), (monitor.model(inputs) / 10).softmax(1).amax(1), atol=1e-6)


def test_baselines_refuse_what_they_cannot_do():
    with pytest.raises(ModelError, match="no dropout layer"):
        MCDropout(Monitor(nn.Conv2d(3, 3, 1)))
    with pytest.raises(InputError, match="two or more"):
        Ensemble([fitted()])
    with pytest.raises(ModelError, match="same classes"):
        Ensemble([fitted(), Monitor(nn.Conv2d(3, 4, 1))])(PICTURES)
    with pytest.raises(InputError, match="not labelled in the model's classes"):
        fit_temperatures(Monitor(nn.Conv2d(3, 4, 1), "msp"), DATA)


def drawn(monitor, seed, temperatures):
    """Random pictures, with labels drawn from the model's own probabilities: bright on the left, dark on the right."""
    torch.manual_seed(seed)
    pictures = torch.randint(128, (16, 24, 24, 3), dtype=torch.uint8)
    pictures[:, :, :12] += 127
    logits = monitor(pictures).logits
    scaled = logits / torch.tensor(temperatures).repeat_interleave(12)
    labels = torch.distributions.Categorical(logits=scaled.movedim(1, -1)).sample()
    labels[:, 0, 0] = UNKNOWN
    entries = [Entry(str(n), pictures[n].numpy(), labels[n].short().numpy()) for n in range(16)]
    return Split("drawn", entries, "pixels", ("a", "b", "c"), "a corner"), pictures, logits, labels.clamp_min(-1)


def test_temperature_scaling_finds_the_true_temperature():
    monitor = Monitor(segmenter(), "msp")
    monitor.model[3].weight.data *= 5
    scalers = fit_temperatures(monitor, drawn(monitor, 0, [3.0, 3.0])[0])
    found = evaluate(monitor, drawn(monitor, 1, [3.0, 3.0])[0], temperatures=scalers).results["predictors"]
    assert found["temperature"]["temperature"] == pytest.approx(3, rel=0.1)
    assert found["temperature"]["ece"] < found["model"]["ece"] / 3


def test_local_temperature_follows_the_picture_and_keeps_the_prediction():
    monitor = Monitor(segmenter(), "msp")
    scalers = fit_temperatures(monitor, drawn(monitor, 0, [0.3, 3.0])[0])
    _, pictures, logits, labels = drawn(monitor, 1, [0.3, 3.0])
    single, local = (scaler(logits, colours_on(logits, pictures)) for scaler in scalers.values())
    assert F.cross_entropy(local, labels, ignore_index=-1) < F.cross_entropy(single, labels, ignore_index=-1) - 0.03
    assert local.argmax(1).equal(logits.argmax(1))
