"""Times every feature, and rewrites the tables in docs/benchmarks.md: python benchmarks/speed.py [DATA]

Run it on a quiet machine. It takes about a quarter of an hour on two cores.
"""

import re
import sys
import tempfile
from itertools import chain
from pathlib import Path

import speed_features
import speed_ratios
import torch
from timing import duration, table

from oddlens.data.images import list_images, read_image

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def publish(name, text):
    print(text, end="\n\n", flush=True)
    before, after = re.split(f"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", PAGE.read_text(), maxsplit=1, flags=re.S)
    PAGE.write_text(f"{before}{text}\n{after}")


@torch.no_grad()
def main(data, scratch):
    torch.manual_seed(0)
    photos = [read_image(path) for path in list_images(data / "road-anomaly/images")[:6]]
    paper = speed_ratios.paper_monitor(photos)
    gap = speed_ratios.float64_gap(paper(photos[5]).evidence)
    publish("accuracy", f"The largest difference over the 131,072 pixels of a frame is {gap:.1e}.")
    measured = chain(
        speed_ratios.frames(photos, paper, scratch),
        speed_ratios.scanning(data, scratch),
        speed_ratios.six_scores(),
        speed_ratios.distances(),
        speed_ratios.start_up(),
    )
    rows = [(work, duration(ours), other, duration(its), f"{its / ours:.3g}x") for work, ours, other, its in measured]
    publish("ratios", table(["work", "oddlens", "against", "its time", "speed"], rows))
    sizes = [f"{way}, {count}" for way in ("API", "CLI") for count in (speed_features.SMALL, speed_features.LARGE)]
    header = ["command", *sizes, "API time grows", "CLI peak memory, and its growth"]
    publish("features", table(header, speed_features.rows(scratch)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else "data"), Path(folder))
