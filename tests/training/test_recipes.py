import tomllib
from pathlib import Path

import pytest
from torch import nn
from typer.testing import CliRunner

from oddlens.cli import app
from oddlens.errors import InputError
from oddlens.losses import LOSSES
from oddlens.training.recipe import MAX_RECIPE_BYTES, parse_changes, read_table
from oddlens.training.schema import construct, load_recipe

RECIPES = Path(__file__).parents[2] / "recipes"
SHIPPED = [
    path
    for path in sorted(RECIPES.glob("*.toml"))
    if read_table(path).get("task") in ("segmenter", "classifier", "detector")
]
PLAIN = """task = "classifier"
out = "runs/first"
epochs = 2
batch_size = 4

[model]
kind = "WideResNet"

[data]
train = 'my data/train'
"""


def written(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_recipe_and_method_is_valid(path):
    plain = load_recipe(path)
    for method in plain.methods:
        recipe = load_recipe(path, method)
        assert (recipe.start, recipe.out) == (plain.out / "model.safetensors", plain.out / method)
        for name, term in recipe.losses.items():
            construct(LOSSES[name], term.model_extra, name, head=nn.Identity())
    assert plain.out.parent == (RECIPES.parent / "runs").resolve()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "cifar10-paper", "cifar100-paper", "voc-detector"])
def test_methods_differ_only_in_their_losses(name):
    path = RECIPES / f"{name}.toml"
    rests = [load_recipe(path, method).model_dump(exclude={"out", "losses"}) for method in load_recipe(path).methods]
    assert len(rests) >= 4 and all(rest == rests[0] for rest in rests)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_recipe_saved_on_windows_means_the_same(tmp_path, encoding):
    windows = written(tmp_path / "windows.toml", PLAIN.replace("a/t", "a\\t").replace("\n", "\r\n\r\n"), encoding)
    assert load_recipe(windows) == load_recipe(written(tmp_path / "clean.toml", PLAIN))


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path, monkeypatch):
    written(tmp_path / "shared/base.toml", PLAIN)
    written(tmp_path / "mine/recipe.toml", 'base = "../shared/base.toml"\nout = "second"')
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(Path("mine/recipe.toml"), changes=parse_changes(["data.test=elsewhere"]))
    assert recipe.out == tmp_path / "mine/second"
    assert recipe.data.train == tmp_path / "shared/my data/train"
    assert recipe.data.test == tmp_path / "elsewhere"


def test_settings_are_toml_values_or_else_text():
    expected = tomllib.loads('a = { b = 0.1, c = [1, 2] }\nd = "x=y"')
    assert parse_changes(["a.b=0.1", "a.c = [1, 2]", "d=x=y"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("epochs", "epoch"), "did you mean 'epochs'"),
        (PLAIN + "flips = true", "did you mean 'flip'"),
        (PLAIN + "[preprocess]\nsise = [8, 8]", "did you mean 'size'"),
        (PLAIN + "[optimizer]\nlearning_rate = nan", "optimizer.learning_rate"),
        (PLAIN.replace("batch_size = 4", ""), "lacks the key batch_size"),
        (PLAIN.replace("= 4", "= 0"), "batch_size"),
        (PLAIN.replace("epochs = 2", ""), "add `epochs` or `steps`"),
        (PLAIN.replace('"runs/first"', '"C:\\Users\\me"'), "single quotes"),
        (PLAIN.replace('"runs/first"', '"runs\\first"'), "single quotes"),
        ('base = "recipe.toml"', "its own base"),
        ('base = "gone.toml"', "gone.toml"),
        ("#" * (MAX_RECIPE_BYTES + 1), "too large"),
    ],
    ids=range(12),
)
def test_a_faulty_recipe_gets_one_line_with_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as refusal:
        load_recipe(written(tmp_path / "recipe.toml", text))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "model.dept=10"], "did you mean 'depth'"),
        (["--set", "model.kind=WideResnet"], "did you mean 'WideResNet'"),
        (["--set", "losses.energy_hing.weight=1"], "did you mean 'energy_hinge'"),
        (["--set", "losses.energy_hinge.margin=1"], "did you mean 'margins'"),
        (["--set", "data.train=nowhere"], "No data at"),
        (["--set", "steps"], "KEY=VALUE"),
        (["--method", "se"], "has no [methods]"),
    ],
)
def test_the_command_refuses_before_it_writes(toys, tmp_path, arguments, message):
    result = CliRunner().invoke(app, ["train", str(toys / "wrn.toml"), "--set", f"out={tmp_path}/out", *arguments])
    assert result.exit_code == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_method_fine_tunes_the_recipes_own_result(toys, tmp_path):
    text = f"base = '{toys}/wrn.toml'\nout = 'out'\nfine_tuning.steps = 2\nmethods.se.losses.semantic_hinge.weight = 1"
    command = ["train", str(written(tmp_path / "recipe.toml", text))]
    assert "train it first" in CliRunner().invoke(app, [*command, "--method", "se"]).stderr
    for arguments in ([], ["--method", "se"]):
        assert "accuracy" in CliRunner().invoke(app, command + arguments).stdout
    assert (tmp_path / "out/model.safetensors").read_bytes() != (tmp_path / "out/se/model.safetensors").read_bytes()
