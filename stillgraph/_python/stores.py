"""What a function may change, read from its source. It serves for code whose run cannot be watched.

`self.tracks[i].age += 1` stores through `("self", "tracks", "age")`, and so does `track.age += 1` in a loop over
`self.tracks`.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType

Chain = tuple[str, ...]  # a variable, then the attributes and the plain keys that lead on from it

_CHANGING_METHODS = set(
    """add append appendleft clear discard extend extendleft fill insert move_to_end pop popitem popleft put
    register_buffer remove reverse rotate send setdefault subtract update __setitem__ __setattr__""".split()
)
_CHANGING_FUNCTIONS = {"next", "setattr", "delattr", "heappush", "heappop", "insort", "copyto", "setitem"}
_SHARING_METHODS = set(
    "detach flatten get items narrow numpy reshape select setdefault squeeze t transpose unsqueeze values view".split()
)
_SHARING_FUNCTIONS = {"enumerate", "getattr", "iter", "list", "reversed", "sorted", "tuple", "vars", "zip"}


@functools.lru_cache(maxsize=64)
def _definitions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """By the name and the first line that their code has."""
    found: dict[tuple[str, int], list[ast.AST]] = defaultdict(list)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            found[node.name, min(part.lineno for part in (node, *node.decorator_list))].append(node)
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.Module):
            found["<module>", 1].append(node)
    return found


def stores_of(code: CodeType) -> set[Chain] | None:
    """None if it has no source. Those of a comprehension count for the function around it."""
    if code.co_name.endswith(("comp>", "<genexpr>")):
        return set()
    try:
        definitions = _definitions("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has been edited since
        return None
    own = definitions.get((code.co_name, code.co_firstlineno))
    return None if own is None else {chain for definition in own for chain in _Function(definition).stores()}


class _Function:
    def __init__(self, definition: ast.AST) -> None:
        self._nodes = list(_inside(definition))
        declared = (node for node in self._nodes if isinstance(node, (ast.Global, ast.Nonlocal)))
        self._outer = {name for node in declared for name in node.names}
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, (ast.For, ast.comprehension)):
                self._note(node.target, node.iter)
            elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._note(target, node.value)

    def _note(self, target: ast.expr, value: ast.expr) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._assigned[node.id].append(value)

    def stores(self) -> Iterator[Chain]:
        for node in self._nodes:
            for target in self._changed_by(node):
                yield from self._chains(target, frozenset())

    def _changed_by(self, node: ast.AST) -> list[ast.expr]:
        if isinstance(node, (ast.Attribute, ast.Subscript, ast.Name)) and not isinstance(node.ctx, ast.Load):
            return [node] if not isinstance(node, ast.Name) or node.id in self._outer else []
        if isinstance(node, ast.AugAssign):
            return [node.target]
        if not isinstance(node, ast.Call):
            return []
        name, found = _called(node), [keyword.value for keyword in node.keywords if keyword.arg == "out"]
        is_in_place = name.endswith("_") and not name.endswith("__")
        if isinstance(node.func, ast.Attribute) and (is_in_place or name in _CHANGING_METHODS):
            found.append(node.func.value)
        is_of_torch = is_in_place and ast.unparse(node.func).startswith(("torch.", "nn.", "F."))
        return [*found, *node.args[:1]] if is_of_torch or name in _CHANGING_FUNCTIONS else found

    def _chains(self, node: ast.expr, followed: frozenset[str]) -> Iterator[Chain]:
        """The ways to the object that `node` gives, unless that is a new one."""
        if isinstance(node, ast.Name):
            yield (node.id,)
            for value in () if node.id in followed else self._assigned.get(node.id, ()):
                yield from self._chains(value, followed | {node.id})
        elif isinstance(node, (ast.Attribute, ast.Subscript)):
            step = node.attr if isinstance(node, ast.Attribute) else getattr(node.slice, "value", None)
            for chain in self._chains(node.value, followed):
                yield (*chain, step) if isinstance(step, str) else chain
        else:
            for source in _sources(node):
                yield from self._chains(source, followed)


def _inside(node: ast.AST) -> Iterator[ast.AST]:
    """Without the functions and classes that a module defines."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.Module) and isinstance(child, (ast.FunctionDef, ast.ClassDef))):
            yield from ast.walk(child)


def _called(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _sources(node: ast.expr) -> list[ast.expr]:
    """The operands whose object, or a part of it, the expression may give."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return [node.func.value] if _called(node) in _SHARING_METHODS else []
    if isinstance(node, ast.Call):
        return node.args if _called(node) in _SHARING_FUNCTIONS else []
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    return node.values if isinstance(node, ast.BoolOp) else node.elts if isinstance(node, ast.Tuple) else []
