"""What int8 does to accuracy and to the false-alarm budget: python benchmarks/int8.py [DATA [UNET]]

UNET is a checkpoint; the default is the first member that recipes/camvid-study.toml trains.
"""

import random
import sys
import tempfile
from pathlib import Path

from timing import table

import oddlens
from oddlens.data.images import list_images
from oddlens.evaluation import evaluate
from oddlens.loading import new_monitor

BUDGET = 0.1


def compare(name, monitor, unknown, calibration, fresh, scratch):
    monitor.export(scratch / "m.onnx", int8=True, normal=calibration)
    for engine, watcher in [("library", monitor), ("int8 export", oddlens.load(scratch / "m.onnx"))]:
        figures = next(iter(evaluate(watcher, unknown).scores.values()))
        alarms = sum(watcher(path).alarm.item() for path in fresh) / len(fresh)
        shares = figures["auroc"], figures["ap"], watcher.decision.false_alarms, alarms
        yield name, engine, *(f"{100 * share:.1f}" for share in shares)


def main(data, unet, scratch):
    normal = list_images(data / "camvid/test/images")
    shuffled = random.Random(0).sample(normal, len(normal))
    calibration, fresh = shuffled[::2], shuffled[1::2]
    own = new_monitor(unet, "hybrid").fit(data / "camvid/val").calibrate(calibration, BUDGET)
    rows = [*compare("U-Net and hybrid, camvid/ood", own, data / "camvid/ood", calibration, fresh, scratch)]
    for name in ("road-fast", "road"):
        rows += compare(f"`{name}`, road-anomaly", oddlens.load(name), data / "road-anomaly", None, fresh, scratch)
    print(table(["monitor", "run by", "AUROC", "AP", "budget", "normal frames with an alarm"], rows))


if __name__ == "__main__":
    given = [*sys.argv[1:], *["data", "runs/camvid-study/member-1"][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as folder:
        main(Path(given[0]), given[1], Path(folder))
