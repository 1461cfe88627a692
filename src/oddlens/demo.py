"""The whole flow on drawn streets, with no download: train, fit, calibrate, evaluate and scan."""

from pathlib import Path

from oddlens.data.synthetic import write_streets
from oddlens.evaluation import evaluate
from oddlens.files import make_output_folder
from oddlens.loading import new_monitor
from oddlens.progress import say
from oddlens.report import main_table, write_report
from oddlens.scanning import scan
from oddlens.training import train

RECIPE = """\
task = "segmenter"
out = "model"
steps = 240
batch_size = 4
model = { kind = "UNet", widths = [24, 16, 32], dropout = 0.0 }
preprocess = { size = [80, 160] }
optimizer = { learning_rate = 0.01, warm_up = 0.1 }
data = { train = "streets/train", test = "streets/val" }
"""
_SCORES = ["default", "hybrid", "neco", "energy", "msp"]


def run_demo(out: Path, device: str = "auto", overwrite: bool = False) -> str:
    """Returns a summary that says where the results are."""
    make_output_folder(out)
    streets = out / "streets"
    say("1/5 Drawing streets. Only the test frames hold animals and cones.")
    write_streets(streets / "train", range(60))
    write_streets(streets / "val", range(100, 140))
    write_streets(streets / "test", range(200, 212), unknown=True)
    write_streets(streets / "test", range(300, 304))
    say("2/5 Training a small U-Net.")
    (out / "recipe.toml").write_text(RECIPE)
    train(out / "recipe.toml", overwrite, device)
    say("3/5 Fitting the monitor, and setting its alarm on other normal frames.")
    monitor = new_monitor(str(out / "model"), _SCORES, device=device)
    monitor.fit(streets / "train").calibrate(streets / "val", false_alarms=0.05).save(out / "monitor.safetensors")
    say("4/5 Evaluating.")
    found = evaluate(monitor, streets / "test")
    page = write_report(found, out / "evaluation", title="oddlens demo", overwrite=overwrite)
    say("5/5 Scanning.")
    summary = scan(monitor, streets / "test" / "images", out / "scan", overwrite=overwrite)
    return (
        f"{main_table(found.results)}\n"
        f"{summary.alarms} of {summary.frames} frames raised the alarm; 12 hold something unknown.\n"
        f"Overlays: {out / 'scan' / 'overlays'}\nReport: {page}"
    )
