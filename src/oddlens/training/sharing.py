"""What makes several processes train exactly as one process would on their joint batch."""

from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oddlens.distributed import rank, world_size


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(tensor)
        return tensor

    @staticmethod
    def backward(context: object, *gradients: Tensor) -> Tensor:
        return _Sum.apply(*gradients)


def total(tensor: Tensor) -> Tensor:
    """The sum over processes, with gradients. DDP's average then gives the gradient of the joint loss."""
    return _Sum.apply(tensor) if world_size() > 1 else tensor


def own_share(batch: Tensor) -> Tensor:
    """This process's run of rows from the joint batch."""
    return batch.tensor_split(world_size())[rank()]


def _in_place(rows: Tensor) -> tuple[Tensor, slice]:
    """`rows` at their place in the joint batch, with zeros for the other processes' rows."""
    counts = torch.zeros(world_size(), dtype=torch.long, device=rows.device)
    counts[rank()] = len(rows)
    lengths = total(counts).tolist()
    place = slice(sum(lengths[: rank()]), sum(lengths[: rank() + 1]))
    layout = torch.channels_last if rows.ndim == 4 else torch.contiguous_format
    joint = rows.new_zeros(sum(lengths), *rows.shape[1:]).contiguous(memory_format=layout)
    joint[place] = rows
    return joint, place


def joined(rows: Tensor) -> Tensor:
    """Every process's rows in rank order, with gradients."""
    return total(_in_place(rows)[0]) if world_size() > 1 else rows


def _dropout(layer: nn.Module, inputs: Tensor) -> Tensor:
    # Every process has the same seed, so each draws the joint batch's mask and keeps its own part.
    if not layer.training:
        return inputs
    joint, place = _in_place(inputs)
    return type(layer).forward(layer, joint)[place]


def _batch_norm(layer: nn.BatchNorm2d, inputs: Tensor) -> Tensor:
    # torch's SyncBatchNorm refuses CPU tensors.
    if not layer.training:
        return type(layer).forward(layer, inputs)
    values, axes = inputs.float(), (0, 2, 3)
    count = total(values.new_tensor(values[:, 0].numel()))
    mean = total(values.sum(axes, keepdim=True)) / count
    variance = total((values - mean).square().sum(axes, keepdim=True)) / count
    with torch.no_grad():
        layer.get_buffer("running_mean").lerp_(mean.flatten(), layer.momentum or 0.1)
        layer.get_buffer("running_var").lerp_(variance.flatten() * count / (count - 1), layer.momentum or 0.1)
        layer.get_buffer("num_batches_tracked").add_(1)
    normed = (values - mean) * (variance + layer.eps).rsqrt()
    return (normed * layer.weight[:, None, None] + layer.bias[:, None, None]).to(inputs.dtype)


def share_batch(model: nn.Module) -> None:
    """Make batch normalisation and dropout act on the joint batch."""
    for layer in model.modules() if world_size() > 1 else ():
        if isinstance(layer, nn.BatchNorm2d):
            layer.forward = partial(_batch_norm, layer)  # type: ignore[method-assign]
        elif isinstance(layer, nn.Dropout | nn.Dropout2d) and layer.p > 0:
            layer.forward = partial(_dropout, layer)  # type: ignore[method-assign]
