import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from oddlens import study
from oddlens.errors import InputError
from oddlens.report import page
from oddlens.training.recipe import read_recipe

RECIPES = Path(__file__).parents[2] / "recipes"
SHRUNK = """
base = '{base}'
out = "out"
mc_dropout = [3]
[data]
minimuad = "muad"
fit = "muad/val"
test = "muad/test"
unknown = ["muad/ood"]
size = [16, 32]
[training]
epochs = {epochs}
batch_size = 2
model = {{ widths = [32, 8] }}
preprocess = {{ size = [16, 32] }}
data = {{ train = "muad/train" }}
"""


def write_muad(root):
    """Frames of 32x64, each with a void row. An unknown lies in every part, though only those of `ood` may count."""
    random = np.random.default_rng(0)
    colours = random.integers(0, 200, (22, 3))
    for part in ("train", "val", "test", "ood"):
        for number in range(2):
            labels = random.integers(19, size=(4, 8)).repeat(8, 0).repeat(8, 1).astype(np.uint8)
            labels[:2], labels[8:16, 8:16] = 21, 19 + number
            image = (colours[labels] + random.integers(55, size=(32, 64, 3))).astype(np.uint8)
            for kind, values in (("leftImg8bit", image), ("leftLabel", labels)):
                (root / part / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / part / kind / f"{number}_{kind}.png")


def recipe(folder, epochs=2, more=""):
    (folder / "study.toml").write_text(more + SHRUNK.format(base=RECIPES / "minimuad.toml", epochs=epochs))
    return folder / "study.toml"


def test_the_papers_protocol_runs_on_a_generated_muad_tree_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_FIGURES", {"sweep": page.charts.sweep})
    write_muad(tmp_path / "muad")
    study.run(recipe(tmp_path), device="cpu")
    results = json.loads((tmp_path / "out/report/results.json").read_text())
    assert list(results["sets"]) == ["muad/ood"] and "19 and 20" in results["sets"]["muad/ood"]["unknown"]
    ensemble = results["scores"]["ensemble-entropy"]
    counts = ensemble["sets"]["muad/ood"]
    assert (ensemble["passes"], counts["normal_count"], counts["unknown_count"]) == (3, 2 * (15 * 32 - 16), 2 * 16)
    hybrid, neco, energy = (entry["unknown_mean"] for entry in list(results["scores"].values())[:3])
    assert hybrid == pytest.approx(0.6 * neco + 0.4 * energy, abs=1e-4)
    assert (tmp_path / "out/report/figures/sweep.pdf").read_bytes().startswith(b"%PDF")
    models = sorted(tmp_path.glob("out/member-*/model.safetensors"))
    assert len({path.read_bytes() for path in models}) == 3

    with pytest.raises(InputError, match="already exists"):
        study.run(recipe(tmp_path))
    monkeypatch.setattr(page, "_FIGURES", {})
    (tmp_path / "out/report").rename(tmp_path / "first")
    with pytest.raises(InputError, match="member-1"):
        study.run(recipe(tmp_path, epochs=3))
    times = [path.stat().st_mtime_ns for path in models[:2]]
    models[2].unlink()
    again = study.run(recipe(tmp_path), device="cpu")
    assert times == [path.stat().st_mtime_ns for path in models[:2]]
    assert again.scores["ensemble-entropy"]["auroc"] == ensemble["auroc"]


@pytest.mark.parametrize(
    ("more", "message"),
    [("scores.ours = 'hybird'", "did you mean 'hybrid'"), ("member = 2", "'members'"), ("models = ['a']", "either")],
)
def test_mistakes_are_refused_before_training(tmp_path, more, message):
    with pytest.raises(InputError, match=message):
        study.run(recipe(tmp_path, more=more))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*-study.toml")), ids=lambda path: path.stem)
def test_the_shipped_studies_are_valid(path):
    assert all(study.make_score(name) for name in read_recipe(path, study.Study).scores.values())
