"""OOD metrics on 14.6 million pixels, beside pytorch-ood's, in CPU time: python benchmarks/metrics_speed.py"""

import statistics
import time

import torch
from pytorch_ood.metrics import OODMetrics
from sklearn.metrics import average_precision_score, roc_auc_score

from oddlens.metrics import StreamingMetrics, ood_metrics

FRAMES = (112, 256, 512)  # miniMUAD's test split


def seconds(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def compare(share):
    random = torch.manual_seed(0)
    is_ood = torch.rand(FRAMES, generator=random) < share
    scores = torch.randn(FRAMES, generator=random) + 1.5 * is_ood
    flat, labels = scores.flatten(), -is_ood.flatten().long()

    def peer():
        metrics = OODMetrics()
        metrics.update(flat, labels)
        metrics.compute()

    def streaming():
        metrics = StreamingMetrics()
        for frame in zip(scores, is_ood, strict=True):
            metrics.update(*frame)
        metrics.compute()

    theirs, exact, streamed = seconds(peer, 3), seconds(lambda: ood_metrics(scores, is_ood), 9), seconds(streaming, 3)
    ours, pair = ood_metrics(scores, is_ood), (is_ood.flatten().numpy(), flat.numpy())
    gap = max(abs(ours.auroc - roc_auc_score(*pair)), abs(ours.ap - average_precision_score(*pair)))
    print(
        f"| {share:.0%} | {theirs:.2f} s | {exact:.3f} s ({theirs / exact:.0f}x) "
        f"| {streamed:.3f} s ({theirs / streamed:.0f}x) | {gap:.0e} |"
    )


if __name__ == "__main__":
    print("| unknown pixels | pytorch-ood | `ood_metrics` | `StreamingMetrics`, by frame | gap to scikit-learn |")
    print("| --- | --- | --- | --- | --- |")
    for share in (0.02, 0.1):
        compare(share)
