"""Measures of OOD detection, of the model's own task, and of its confidence."""

from oddlens.metrics.ood import OodMetrics, ood_metrics
from oddlens.metrics.streaming import StreamingMetrics

__all__ = ["OodMetrics", "StreamingMetrics", "ood_metrics"]
