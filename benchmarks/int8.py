"""What int8 does to accuracy and to the false-alarm budget: python benchmarks/int8.py [DATA [UNET]]

UNET is a checkpoint; the default is the first member that recipes/camvid-study.toml trains.
"""

import random
import sys
import tempfile
from pathlib import Path
from unittest import mock

from timing import table

import oddlens
from oddlens.data.images import list_images
from oddlens.evaluation import evaluate
from oddlens.loading import new_monitor

BUDGET = 0.1


def measure(watcher, sets, fresh):
    alarms = sum(watcher(path).alarm.item() for path in fresh) / len(fresh)
    found = [next(iter(evaluate(watcher, unknown).scores.values())) for unknown in sets]
    figures = ", ".join(f"{100 * each['auroc']:.1f} / {100 * each['ap']:.1f}" for each in found)
    return figures, f"{100 * watcher.decision.false_alarms:.1f}", f"{100 * alarms:.1f}"


def compare(name, monitor, sets, calibration, fresh, scratch):
    monitor.export(scratch / "m.onnx", int8=True, normal=calibration)
    yield name, "library", *measure(monitor, sets, fresh)
    if name == "`road-fast`":
        with mock.patch("oddlens.models.engines.multiplies_bfloat16", return_value=False):
            yield name, "library, in int8", *measure(monitor, sets, fresh)
    yield name, "int8 export", *measure(oddlens.load(scratch / "m.onnx"), sets, fresh)


def main(data, unet, scratch):
    normal = list_images(data / "camvid/test/images")
    shuffled = random.Random(0).sample(normal, len(normal))
    calibration, fresh = shuffled[::2], shuffled[1::2]
    own = new_monitor(unet, "hybrid").fit(data / "camvid/val").calibrate(calibration, BUDGET)
    rows = [*compare("U-Net and hybrid", own, [data / "camvid/ood"], calibration, fresh, scratch)]
    roads = [data / "road-anomaly", data / "smiyc-obstacle"]
    for name in ("road-fast", "road"):
        rows += compare(f"`{name}`", oddlens.load(name), roads, None, fresh, scratch)
    print(table(["monitor", "run by", "AUROC / AP", "budget", "normal frames with an alarm"], rows))


if __name__ == "__main__":
    given = [*sys.argv[1:], *["data", "runs/camvid-study/member-1"][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(given[0]), given[1], Path(folder))
