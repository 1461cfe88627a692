"""One evaluation with uneven and empty shards. Under torchrun, each process writes its results into a folder."""

import json
import sys
from pathlib import Path

from evaluation_toys import fitted, scenes

from oddlens import distributed
from oddlens.evaluation import MCDropout, evaluate


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {} if path.endswith("ms_per_frame") else {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flat(item, f"{path}/{name}").items()}


def results():
    """Two processes get 3 and 2 frames of the first set, and 1 and 0 of the last."""
    monitor = fitted().calibrate(scenes(9, 5, unknown=False), 0.1)
    others = [scenes(2, 1, "odd"), scenes(1, 2, "lone")]
    baselines = [MCDropout(monitor, 2)]
    found = [evaluate(monitor, scenes(5), others[:count], baselines=baselines, track="obstacle") for count in (1, 2)]
    return flat([[each.results, [view.name for view in each.scenes + each.misses]] for each in found])


if __name__ == "__main__":
    with distributed.joined():
        Path(sys.argv[1], f"{distributed.rank()}.json").write_text(json.dumps(results()))
