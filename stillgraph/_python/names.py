"""The names that a piece of code uses, read from its bytecode."""

from __future__ import annotations

import dis
import functools
from dataclasses import dataclass
from types import CodeType

_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"}
_LOADS |= {"LOAD_SUPER_ATTR", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS"}
_REFLECTION = {"globals", "locals", "vars", "eval", "exec", "f_locals", "f_globals"}
_CALLING_BACK = {"map", "filter", "partial", "reduce", "starmap", "accumulate", "methodcaller", "vectorize", "sorted"}
_BY_COMPUTED_NAME = {
    *_REFLECTION,
    "getattr",
    "attrgetter",
    "__dict__",
    "__getattribute__",
    "__closure__",
    "__globals__",
}


@dataclass(frozen=True)
class Names:
    """The names in one code object."""

    mentioned: frozenset[str]
    read: frozenset[str]  # for more than `name += 1` or `name.append(...)`
    imported: tuple[tuple[str, int], ...]  # each with its number of leading dots

    @property
    def uses_reflection(self) -> bool:
        return not self.read.isdisjoint(_REFLECTION)

    @property
    def hands_on_functions(self) -> bool:
        """Whether it may have C code call a function for it."""
        return not self.read.isdisjoint(_CALLING_BACK)

    @property
    def may_read_any_name(self) -> bool:
        return not self.read.isdisjoint(_BY_COMPUTED_NAME)


def _only_tallies(instructions: list[dis.Instruction]) -> bool:
    """`instructions` starts at the load of a name."""
    if instructions[1].opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return bool(instructions[1].argval == "append")
    load, amount, add, *rest = (instruction for instruction in instructions if instruction.opname != "SWAP")
    is_stored = any(
        instruction.opname.startswith("STORE_") and instruction.argval == load.argval for instruction in rest[:1]
    )
    return amount.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and add.argrepr == "+=" and is_stored


@functools.lru_cache(maxsize=4096)
def names_of(code: CodeType) -> Names:
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    texts = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}  # for getattr
    read = {
        instruction.argval
        for index, instruction in enumerate(instructions)
        if instruction.opname in _LOADS
        and not (index + 5 <= len(instructions) and _only_tallies(instructions[index : index + 5]))
    }
    imported = [
        (instruction.argval, instructions[index - 2].argval)
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    ]
    return Names(frozenset({*code.co_names, *texts}), frozenset(read | texts), tuple(imported))


def loads_before(code: CodeType, offset: int) -> list[tuple[str, int]]:
    """The names that it loads up to there, each with its line, the last first."""
    loads = (x for x in dis.get_instructions(code) if x.offset <= offset and x.opname.startswith("LOAD_"))
    return [(str(load.argval), (load.positions and load.positions.lineno) or 0) for load in loads][::-1]
