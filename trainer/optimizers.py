"""Checks the user's optimizers, and keeps them from being stepped behind the trainer's back."""

import inspect
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer

from abreast.trainer.update import Update


def checked_optimizers(optimizers: Optimizer | Sequence[Optimizer], model: nn.Module) -> list[Optimizer]:
    listed = list(optimizers) if isinstance(optimizers, (list, tuple)) else [optimizers]
    own = set(map(id, model.parameters()))
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be a torch optimizer or a list of them, not {type(optimizer)}. "
                "Pass one such as torch.optim.AdamW(model.parameters())."
            )
        name = type(optimizer).__name__
        if strangers := sum(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
            raise ValueError(
                f"{name} holds {strangers} parameter(s) that are not the model's. Make it from model.parameters(). "
                "To train several modules, or a loss's own parameters, put them in one nn.ModuleDict."
            )
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise ValueError(f"{name} evaluates the loss itself, through a closure. Use one that takes a gradient.")
    return listed  # type: ignore[return-value]


def refuse_direct_steps(optimizers: Sequence[Optimizer], update: Update) -> weakref.finalize:
    """Until the result is called or `update` is collected, `optimizer.step()` on accumulated sums raises."""
    reference = weakref.ref(update)

    def refuse(optimizer: Optimizer, *arguments: Any) -> None:
        if (alive := reference()) and alive.is_pending and not alive.was_cleared(optimizer):
            raise RuntimeError(
                "Call trainer.step() in place of optimizer.step(): it weighs the accumulated batches, unscales and "
                "clips first."
            )

    refuse.is_abreasts = True  # type: ignore[attr-defined]
    handles = ExitStack()
    for optimizer in optimizers:
        handles.enter_context(optimizer.register_step_pre_hook(refuse))
    return weakref.finalize(update, handles.close)
