"""Turns a recording into two plain Python functions, which call the operators one after another."""

import linecache
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from abreast.trainer.replay.recorder import Call, Name, Recording, of_kind, replaced

aten = torch.ops.aten
_FILE = "<abreast replay>"


class Program(NamedTuple):
    """`forward(*inputs)` returns `(outputs, saved)`. `backward(saved, seed)` returns the gradients."""

    forward: Callable[..., tuple[list[Tensor], list[Tensor]]]
    backward: Callable[[list[Tensor], Tensor], list[Tensor | None]]


def build(recording: Recording, kind: Literal["direct", "compiled", "checking"]) -> Program:
    """A `checking` program fills new memory with NaN, so that a kernel that was not recorded is missed loudly."""
    constants: dict[str, Any] = {name: tensor.detach() for name, tensor in recording.outside.items()}
    forward, backward, same = _simplify(recording, constants, fold=kind != "compiled")
    outputs, gradients = replaced(Name, lambda name: same.get(name, name), (recording.outputs, recording.gradients))

    def text(value: Any) -> str:
        if isinstance(value, Name) or value is None or type(value) in (bool, int):
            return str(value)
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        constants[name := f"c{len(constants)}"] = value
        return name

    def lines(calls: list[Call], returned: Any) -> list[str]:
        """Frees each tensor after its last use, as eager code and autograd do."""
        live, written = set(_names(returned)), []
        for call in reversed(calls):
            used = _names((call.args, call.kwargs, call.results))
            if dead := [name for name in dict.fromkeys(used) if name not in live and name not in constants]:
                written.append(f"del {', '.join(dead)}")
            live.update(used)
            keywords = ", ".join(f"{key!r}: {text(value)}" for key, value in call.kwargs.items())
            arguments = [*map(text, call.args), *[f"**{{{keywords}}}"] * bool(keywords)]
            written.append(f"{_target(call.results)} = {text(_callable(call.operator, kind))}({', '.join(arguments)})")
        return written[::-1]

    made = {*recording.inputs, *_names([call.results for call in forward])}
    needed = _names(([(call.args, call.kwargs) for call in backward], gradients))
    saved = [name for name in dict.fromkeys(needed) if name in made]
    unpack = [f"{text(saved)} = saved", *["saved.clear()"] * (kind != "compiled")]
    guard = "if True:" if kind == "compiled" else f"with {text(torch._C._AutoDispatchBelowADInplaceOrView)}():"
    source = _function(
        f"forward({', '.join(recording.inputs)})", guard, lines(forward, (outputs, saved)), text([outputs, saved])
    )
    source += _function(
        f"backward(saved, {recording.seed or '_'})", guard, unpack + lines(backward, gradients), text(gradients)
    )
    constants = {str(name): value for name, value in constants.items()}  # torch.compile guards only plain keys.
    exec(compile(source, _FILE, "exec"), constants)
    if kind == "compiled":
        # All functions without a source file share one wrapper in torch.compile, and its eight variants.
        linecache.cache[_FILE] = 0, None, [], _FILE
        return Program(*(torch.compile(constants[name], dynamic=False, fullgraph=True) for name in Program._fields))
    return Program(*(constants[name] for name in Program._fields))


def _simplify(
    recording: Recording, constants: dict[str, Any], fold: bool
) -> tuple[list[Call], list[Call], dict[Any, Name]]:
    """Drops what only served autograd, and with `fold` takes views of outside tensors once instead of every time.

    Also returns the name that stands for each dropped one.
    """
    calls = recording.forward + recording.backward
    reshaped = {call.args[0] for call in calls if torch.Tag.inplace_view in call.operator.tags}
    same: dict[Any, Name] = {}
    transposes: dict[Name, Name] = {}
    kept: dict[int, Call] = {}
    for index, call in enumerate(calls):
        args, kwargs = replaced(Name, lambda name: same.get(name, name), (call.args, call.kwargs))
        inputs, results = _names((args, kwargs)), _names(call.results)
        plain_view = call.operator.is_view and reshaped.isdisjoint([*inputs, *_names(call.args), *results])
        if plain_view and call.operator in (aten.detach.default, aten.alias.default) and results:
            same[results[0]] = args[0]
        elif plain_view and call.operator is aten.t.default and args[0] in transposes:
            same[results[0]] = transposes[args[0]]
        elif plain_view and fold and results and all(name in constants for name in inputs):
            given = replaced(Name, constants.get, (args, kwargs))
            constants.update(zip(results, of_kind(Tensor, call.operator(*given[0], **given[1])), strict=True))
        else:
            kept[index] = Call(call.operator, args, kwargs, call.results)
            if plain_view and call.operator is aten.t.default:
                transposes[results[0]] = args[0]
    live = {same.get(name, name) for name in _names((recording.outputs, recording.gradients))}
    for index, call in reversed(list(kept.items())):
        if call.operator.is_view and live.isdisjoint(_names(call.results)):
            del kept[index]
        else:
            live.update(_names((call.args, call.kwargs)))
    cut = len(recording.forward)
    return [c for i, c in kept.items() if i < cut], [c for i, c in kept.items() if i >= cut], same


def _function(head: str, guard: str, lines: list[str], returned: str) -> str:
    return f"def {head}:\n    {guard}\n" + "".join(f"        {line}\n" for line in [*lines, f"return {returned}"])


def _names(tree: Any) -> list[Name]:
    return of_kind(Name, tree)


def _target(results: Any) -> str:
    if isinstance(results, list):
        return f"[{', '.join(map(_target, results))}]"
    return results if isinstance(results, Name) else "_"


def _callable(operator: Any, kind: str) -> Any:
    if kind == "checking" and "empty" in operator.__name__:
        return lambda *args, **kwargs: _poisoned(operator(*args, **kwargs))
    return operator if kind == "compiled" else operator._op


def _poisoned(tensor: Tensor) -> Tensor:
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor
