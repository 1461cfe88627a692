"""Each command through the API and the CLI, on a small input and on ten times as much."""

import torch
from timing import duration, process, race

import oddlens
from oddlens.data.splits import open_split
from oddlens.data.synthetic import write_streets
from oddlens.demo import RECIPE
from oddlens.evaluation import evaluate
from oddlens.loading import new_monitor
from oddlens.report import write_report
from oddlens.training import train

SMALL, LARGE = 40, 400
SLOW = ("train", "export")


def commands(count, scratch):
    """For each: a call through the API, and the words for the CLI. Both sizes share the model and the monitors."""
    folder, recipe, model = scratch / f"streets{count}", scratch / f"recipe{count}.toml", str(scratch / "model")
    write_streets(folder / "normal", range(count))
    write_streets(folder / "odd", range(1000, 1000 + count), unknown=True)
    recipe.write_text(RECIPE.replace("streets/train", f"{folder.name}/normal").replace(', test = "streets/val"', ""))
    fitted, calibrated, out = scratch / "fitted.safetensors", scratch / "calibrated.safetensors", scratch / "out"
    normal, odd = folder / "normal", folder / "odd"
    return {
        "train": (
            torch.enable_grad()(lambda: train(recipe, True, changes={"steps": count})),
            [recipe, "--set", f"steps={count}"],
        ),
        "fit": (
            lambda: new_monitor(model, "hybrid").fit(normal),
            [normal, "--model", model, "--score", "hybrid", "--out", fitted],
        ),
        "calibrate": (lambda: oddlens.load(fitted).calibrate(normal), [fitted, normal, "--out", calibrated]),
        "scan": (
            lambda: oddlens.scan(oddlens.load(calibrated), odd / "images", out, overwrite=True),
            [odd / "images", "--monitor", calibrated, "--out", out],
        ),
        "evaluate": (
            lambda: write_report(evaluate(oddlens.load(calibrated), odd), scratch / "report", overwrite=True),
            [odd, "--monitor", calibrated, "--out", scratch / "report"],
        ),
        "export": (
            lambda: oddlens.load(calibrated).export(scratch / "m.onnx", int8=True, normal=normal),
            [calibrated, "--int8", "--normal", normal, "--out", scratch / "m.onnx"],
        ),
    }


def alone(count, scratch):
    monitor = oddlens.load(scratch / "calibrated.safetensors")
    pictures = [example.image for example in open_split(scratch / f"streets{count}/odd")]
    return lambda: [monitor(picture).alarm for picture in pictures]


def rows(scratch):
    small, large = commands(SMALL, scratch), commands(LARGE, scratch)
    for name in small:
        calls, words = zip(small[name], large[name], strict=True)
        api, more_api = race(*calls, repeats=1 if name in SLOW else 3, warm=False)
        (cli, memory), (more_cli, more_memory) = (process("-m", "oddlens", name, *w, "--overwrite") for w in words)
        times = map(duration, (api, more_api, cli, more_cli))
        yield f"`{name}`", *times, f"{more_api / api:.1f}x", f"{memory:.0f} MB, {more_memory / memory:.2f}x"
    times = race(alone(SMALL, scratch), alone(LARGE, scratch), repeats=3)
    yield "the monitor alone, frames in memory", *map(duration, times), "", "", "", ""
    for words in (["info", scratch / "calibrated.safetensors"], ["demo", "--out", scratch / "demo"]):
        cli, memory = process("-m", "oddlens", *words)
        yield f"`{words[0]}`", "", "", duration(cli), "", "", f"{memory:.0f} MB"
