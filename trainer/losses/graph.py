"""What a shard's autograd graph tells about the backward pass to come."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_of(tensors: Iterable[Tensor]) -> list[Any]:
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def leaves_of(nodes: list[Any]) -> list[Tensor]:
    """The tensors that will get a gradient."""
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]


def reenters_forward(nodes: list[Any]) -> bool:
    """Whether backward will run forward code again, as activation checkpointing does, or a module's backward hooks."""
    for node in nodes:
        reenters, saved_names = _traits(node.__class__)
        if reenters:
            return True
        for name in saved_names:
            saved = getattr(node, name)
            if any(item.unpack_hook for item in (saved if isinstance(saved, tuple) else (saved,)) if item is not None):
                return True
    return False


@functools.lru_cache(maxsize=4096)
def _traits(kind: type) -> tuple[bool, list[str]]:
    backward = getattr(getattr(kind, "_forward_cls", None), "backward", None)
    reenters = "enable_grad" in getattr(getattr(backward, "__code__", None), "co_names", ())
    opaque = kind.__name__ in ("BackwardHookFunctionBackward", "CompiledFunctionBackward")
    return reenters or opaque, [name for name in dir(kind) if name.startswith("_raw_saved_")]
