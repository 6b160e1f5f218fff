"""What a Python function reads from outside itself, found in its bytecode without calling it."""

import bisect
import contextlib
import dis
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "RETURN_", "YIELD_VALUE", "GET_ITER", "RAISE_VARARGS")
_BOOKKEEPING = ("RESUME", "NOP", "COPY_FREE_VARS", "MAKE_CELL", "LOAD_CLOSURE")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_ADDERS = ("append", "extend", "add", "update", "write")


@dataclass(frozen=True)
class Read:
    """A step of the code in words, or the value of a name with its attributes: `args.alpha`.

    `passed` says that the function hands the value on, and does not just call it. A function that
    is defined inside is given as its code.
    """

    value: Any
    passed: bool = False
    by_name: bool = False


@dataclass(frozen=True)
class Import:
    """A module that a function imports as it runs."""

    module: str


def reads(function: types.FunctionType, owner: Any, is_whole: Callable[[Any], bool]) -> list[Read]:
    """All that can reach the result of `function`, which may be a method of `owner`, in order.

    Left out are guards that only raise, and the logs and counters that it keeps. Attributes are
    not looked up on a value that `is_whole`, and no property is run.
    """
    code, outer = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The name has no value yet.
            outer[name] = cell.cell_contents
    defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])  # noqa: B905
    outer |= dict(defaults) | (function.__kwdefaults__ or {})
    if owner is not None and code.co_argcount:
        outer[code.co_varnames[0]] = owner
    return list(_reads(code, outer, function.__globals__, is_whole))


def _reads(
    code: types.CodeType,
    outer: Mapping[str, Any],
    module: Mapping[str, Any],
    is_whole: Callable[[Any], bool],
) -> Iterator[Read]:
    def named(step: dis.Instruction) -> list[Any]:
        if step.opname == "LOAD_GLOBAL":
            return [module[step.argval]] if step.argval in module else []
        if step.opname == "LOAD_DEREF" or "LOAD_FAST" in step.opname:
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            return [outer[name] for name in names if name in outer]
        return []

    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # A call begins in the source where the thing that is called does.
    calls = {_start(step) for step in steps if step.opname.startswith("CALL")}
    kept = [
        statement
        for statement, following in _statements(steps)
        if not _is_guard(statement, following) and not _keeps_a_log(statement, named)
    ]
    offsets = [step.offset for statement in kept for step in statement]
    for statement in kept:
        at = 0
        while at < len(statement):
            step, at = statement[at], at + 1
            if values := named(step):
                yield from (Read(value, passed=True, by_name=True) for value in values[:-1])
                following = itertools.takewhile(lambda s: s.opname in _ATTRIBUTES, statement[at:])
                names = [each.argval for each in following]
                at += len(names)
                yield from _looked_up(
                    values[-1], names, _start(statement[at - 1]) in calls, is_whole
                )
            elif isinstance(step.argval, types.CodeType):
                inner = {n: value for n, value in outer.items() if n in step.argval.co_freevars}
                if step.argval.co_name not in _COMPREHENSIONS:
                    yield Read(step.argval, passed=True)
                yield from _reads(step.argval, inner, module, is_whole)
            elif step.opname == "IMPORT_NAME":
                yield Read(Import(step.argval))
            elif _jumps(step):  # By steps that are kept, so that a new log line moves nothing.
                yield Read(f"{step.opname} {bisect.bisect_left(offsets, step.argval)}")
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, str | frozenset):
                yield Read(step.argval)  # A text may name an image, and a set prints in any order.
            elif step.opname not in _BOOKKEEPING:
                yield Read(f"{step.opname} {_argument(step, code)!r}")


def _statements(steps: list[dis.Instruction]) -> Iterator[tuple[list[dis.Instruction], float]]:
    """The steps, cut wherever a value is used up, each lot with the offset of the next.

    A condition goes with what follows it.
    """
    start = 0
    for end, step in enumerate(steps, 1):
        uses_up = step.opname.startswith(_STATEMENT_ENDS) and "LOAD" not in step.opname
        if uses_up or end == len(steps):
            yield steps[start:end], steps[end].offset if end < len(steps) else math.inf
            start = end


def _jumps(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasjrel


def _is_guard(statement: list[dis.Instruction], following: float) -> bool:
    """Whether it raises or does nothing. A condition that skips more than that decides more."""
    targets = [step.argval for step in statement if _jumps(step)]
    stays = all(statement[0].offset <= target <= following for target in targets)
    return statement[-1].opname == "RAISE_VARARGS" and stays


def _keeps_a_log(
    statement: list[dis.Instruction], named: Callable[[dis.Instruction], list[Any]]
) -> bool:
    """Whether it is like `print(...)`, or `seen.append(chunk)` or `calls += 1` on an outer name."""
    loads = [step for step in statement if step.opname.startswith("LOAD_")]
    if not loads or any(named(step) for step in loads[1:]) or any(map(_jumps, statement)):
        return False
    if statement[-1].opname == "POP_TOP":
        adds = len(loads) > 1 and loads[1].opname in _ATTRIBUTES and loads[1].argval in _ADDERS
        return loads[0].argval == "print" or (adds and bool(named(loads[0])))
    counts = any(step.opname == "BINARY_OP" and step.argrepr == "+=" for step in statement)
    return counts and statement[-1].opname != "STORE_FAST" and bool(named(loads[0]))


def _looked_up(
    value: Any, names: list[str], called: bool, is_whole: Callable[[Any], bool]
) -> Iterator[Read]:
    for at, name in enumerate(names):
        if isinstance(value, list | set | dict) and name in _ADDERS:
            return
        found = value if is_whole(value) else _attribute(value, name)
        if found is value:
            yield from (Read(value, passed=True, by_name=True), *map(Read, names[at:]))
            return
        value = found
    yield Read(value, passed=not called, by_name=True)


def _attribute(owner: Any, name: str) -> Any:
    """The attribute, or `owner` itself if it has none or would have to compute it."""
    if isinstance(owner, types.ModuleType):
        return getattr(owner, name, owner)
    found = inspect.getattr_static(owner, name, owner)
    if isinstance(found, types.FunctionType | staticmethod | classmethod):
        return getattr(owner, name)
    return owner if hasattr(type(found), "__get__") else found


def _argument(step: dis.Instruction, code: types.CodeType) -> Any:
    return code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)
