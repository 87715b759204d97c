"""What must be the same for a recording to serve: the Python values, and the form of the batch."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from abreast.trainer.batches import PLAIN, Shard
from abreast.trainer.nested import children, keys, map_tensors, tensors_in
from abreast.trainer.replay.escapes import Unrecordable
from abreast.trainer.watch import Watch


class Watches:
    """The last few snapshots of something, so that going back and forth between states needs no new ones."""

    def __init__(self) -> None:
        self._recent: list[Watch] = []
        self.just_changed: str | None = None

    def current(self, root: Any, name: str, skip: Collection[int], package: str) -> Watch:
        self.just_changed = None
        for watch in self._recent:
            if watch.root == root and watch.unchanged():
                break
        else:
            watch = Watch(root, name, skip, package)
            self.just_changed = watch.difference(self._recent[0]) if self._recent else None
        if not self._recent or watch is not self._recent[0]:
            self._recent = [watch, *(other for other in self._recent if other.digest != watch.digest)][:4]
        return watch


def form_of(node: Any, values: bool = True) -> Any:
    """All of a batch but the contents of its tensors and, without `values`, of its other leaves."""
    if isinstance(node, Tensor):
        return node.shape, node.dtype, node.stride() if node.layout == torch.strided else None, node.requires_grad
    parts = children(node)
    if parts is not None:
        names = () if isinstance(node, (tuple, list)) else tuple(keys(node))
        return type(node), names, *[form_of(part, values) for part in parts]
    if values and not isinstance(node, PLAIN):
        raise Unrecordable(f"the batch holds a {type(node).__name__}", "Put only tensors in it.", "")
    return repr(node) if values else type(node)


def dense(shard: Shard) -> Shard:
    """A tensor with gaps or overlaps is copied, so that a rehearsal's copy of it has the same strides."""
    if all(map(Tensor.is_contiguous, tensors_in(shard.batch))):
        return shard
    return Shard(map_tensors(torch.clone, shard.batch), shard.rows)
