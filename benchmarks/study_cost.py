"""What eight scores cost beside one, on the DINOv2 segmenter: OMP_NUM_THREADS=1 python benchmarks/study_cost.py

It needs the model that `oddlens train recipes/camvid-dinov2.toml` trains. Times are CPU time, without the report.
"""

import time

from oddlens.data.splits import open_split
from oddlens.evaluation import evaluate, with_scores
from oddlens.loading import new_monitor

SCORES = ["hybrid", "neco", "energy", "msp", "entropy", "mahalanobis", "knn", "vim"]


def seconds(monitor, data):
    start = time.process_time()
    evaluate(monitor, data)
    return time.process_time() - start


if __name__ == "__main__":
    eight = with_scores(new_monitor("runs/camvid-dinov2"), SCORES, open_split("data/camvid/val")[::5])
    one = with_scores(eight, SCORES[:1])
    print("| set | one score | eight scores | ratio |\n| --- | --- | --- | --- |")
    for data in (open_split("data/camvid/ood")[::4], open_split("data/road-anomaly")):
        alone, together = seconds(one, data), seconds(eight, data)
        print(f"| {len(data)} frames of {data.name} | {alone:.1f} s | {together:.1f} s | {together / alone:.2f} |")
