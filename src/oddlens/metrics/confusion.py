"""Accuracy and IoU from a confusion matrix, which adds up over batches and processes."""

import torch
from torch import Tensor


def confusion_matrix(prediction: Tensor, labels: Tensor, classes: int) -> Tensor:
    """`[true, predicted]` counts. Void and unknown labels, which are negative, are left out."""
    cells = torch.where(labels >= 0, labels.int() * classes + prediction.int(), classes**2)
    return cells.flatten().bincount(minlength=classes**2 + 1)[:-1].view(classes, classes)


def accuracy(matrix: Tensor) -> float:
    return int(matrix.diagonal().sum()) / int(matrix.sum())


def class_iou(matrix: Tensor) -> Tensor:
    """NaN for a class that has no true example."""
    matrix = matrix.cpu().double()
    hits, true = matrix.diagonal(), matrix.sum(1)
    return torch.where(true > 0, hits / (true + matrix.sum(0) - hits), torch.nan)


def mean_iou(matrix: Tensor) -> float:
    return float(class_iou(matrix).nanmean())
