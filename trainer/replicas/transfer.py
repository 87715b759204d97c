"""Moves shards, weights and gradients between devices.

All GPU work goes to the stream that is current on the calling thread, so it needs no further ordering. Only the copies
of shards from the host run on a stream of their own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from abreast.trainer.nested import map_leaves

Gradients = list[Tensor | None]  # One for each of the model's parameters; None where it took no part.


def move(batch: Any, device: torch.device) -> Any:
    """`batch` on `device`. Objects with a `to` method, such as packed sequences and graphs, move themselves."""
    if device.type == "cpu" and not torch.cuda.is_initialized():
        return batch

    def move_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_cpu and device.type == "cuda" and leaf.layout == torch.strided:
            return _upload(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move_leaf, batch)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies while the GPU still works on the batch before."""
    compute, copy = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copy):
        moved = tensor.to(device, non_blocking=True)
    compute.wait_stream(copy)
    moved.record_stream(compute)
    return moved


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(list(targets), list(sources))


def copier(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
    """`copy_into`, to be called again and again. A GPU copies a list in one kernel only if it has one dtype."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources):
        groups[source.dtype][0].append(target)
        groups[source.dtype][1].append(source)

    def copy() -> None:
        for group in groups.values():
            copy_into(*group)

    return copy


def broadcast(sources: Sequence[Tensor], copies: Mapping[torch.device, Sequence[Tensor]]) -> None:
    """Overwrites each device's copies of `sources`: by NCCL, in flat buffers, where all devices are GPUs."""
    if not copies or not sources:
        return
    devices = [sources[0].device, *copies]
    received: Sequence[Sequence[Tensor]] = [sources] * len(copies)
    if all(device.type == "cuda" for device in devices):
        received = comm.broadcast_coalesced([source.detach() for source in sources], devices)[1:]
    for targets, tensors in zip(copies.values(), received):
        copy_into(targets, tensors)


def add_into(sums: Gradients, gradients: Gradients) -> None:
    """Adds `gradients` to `sums`, on the same device, and may take them over. An empty list is zero."""
    if not sums:
        sums += gradients
        return
    targets, terms = [], []
    for index, gradient in enumerate(gradients):
        if gradient is None:
            continue
        total = sums[index]
        if total is None:
            sums[index] = gradient
        elif total.is_sparse:
            sums[index] = gradient + total
        else:
            targets.append(total)
            terms.append(gradient)
    if targets:
        torch._foreach_add_(targets, terms)


def sum_over_devices(parameters: Sequence[Tensor], parts: dict[torch.device, Gradients]) -> Gradients:
    """The sum of each distinct device's gradients, on the first: by NCCL, in flat buffers, where all are GPUs."""
    sums, *others = parts.values()
    if others and all(device.type == "cuda" for device in parts):
        return _sum_over_gpus(parameters, parts)
    for gradients in others:
        add_into(sums, [g if g is None else g.to(parameter.device) for g, parameter in zip(gradients, parameters)])
    return sums


def _sum_over_gpus(parameters: Sequence[Tensor], parts: dict[torch.device, Gradients]) -> Gradients:
    # Every GPU takes part, with zeros for what it lacks, since each new set of GPUs would set NCCL up again.
    columns = list(zip(*parts.values()))
    used = {index: like for index, column in enumerate(columns) for like in column if like is not None}
    inputs = [
        [torch.zeros_like(like, device=device) if part[i] is None else part[i] for i, like in used.items()]
        for device, part in parts.items()
    ]
    sums: Gradients = [None] * len(parameters)
    for index, total in zip(used, comm.reduce_add_coalesced(inputs, next(iter(parts)).index) if used else ()):
        parameter = parameters[index]
        laid_out = total.is_sparse or total.stride() == parameter.stride()
        sums[index] = total if laid_out else torch.empty_like(parameter).copy_(total)
    return sums
