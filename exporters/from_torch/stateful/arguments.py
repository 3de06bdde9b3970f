"""What a call writes into its arguments. The file gives that as outputs, after the model's results."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from stillgraph._base.refusals import Unsupported
from stillgraph._sources.trees import Call, Leaf, argument_leaves, as_tensor, has_entries, path_text
from stillgraph.exporters.from_torch.stateful.changes import start_again
from stillgraph.exporters.from_torch.values.memory import RealTensors
from stillgraph.exporters.from_torch.values.stand_ins import is_data_array, is_data_list
from stillgraph.exporters.from_torch.values.tensor import Traced
from stillgraph.exporters.from_torch.values.views import View
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node
from stillgraph.rewrites.planning.ports import WrittenArgument


class Arguments:
    """The arguments that a model writes to. The capture starts again whenever a run finds more."""

    def __init__(self, model: Callable[..., Any], call: Call, has_state_in_objects: bool) -> None:
        """With `has_state_in_objects`, objects that hold no input are carried from call to call instead."""
        self._names = call.argument_names(model)
        self._left_out = {id(x) for x in call.leaves if has_state_in_objects and not has_entries(x)}
        self._held: set[str] = set()
        self._added: list[str] | None = None  # the paths of the tensors that the example's call adds
        self.written: dict[str, WrittenArgument] = {}
        self._given: dict[str, Any] = {}
        self._inputs: dict[str, tuple[Leaf, Node]] = {}

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = zip(self._names, (*args, *kwargs.values()), strict=True)
        self._given = {name: value for name, value in named if id(value) not in self._left_out}
        self._inputs = {path: (leaf, _view(leaf).node) for path, leaf in self._tensors(self._given).items()}

    def held(self) -> tuple[Any, ...]:
        """The caller sees these after the call, so they are part of the state at a join."""
        return tuple(value for name, value in self._given.items() if name in self._held)

    def _tensors(self, names: Iterable[str]) -> dict[str, Leaf]:
        leaves = [leaf for name in names for leaf in argument_leaves(name, self._given[name])]
        if any(is_data_list(leaf.value) for leaf in leaves):
            raise Unsupported("The model leaves a list in an argument, whose length depends on the data.")
        return {path_text(leaf): leaf for leaf in leaves if has_entries(leaf.value)}

    def look(self, overwritten_choices: list[Node]) -> None:
        """Before paths may join. A join can have made an input one of several tensors that the model writes to."""
        unseen = [name for name in self._given if name not in self._held]
        containers = [name for name in unseen if type(self._given[name]) is not Traced]
        now, chosen = self._tensors(containers), _chosen_among(overwritten_choices)
        found = {leaf.path[0] for path, leaf in now.items() if path not in self._inputs}
        for path, (leaf, node) in self._inputs.items():
            if leaf.path[0] not in self._held:
                is_replaced = path in now and now[path].value is not leaf.value
                if is_replaced or _view(leaf).memory.was_written or node in chosen:
                    found.add(leaf.path[0])
        overwritten_choices.clear()
        if found:
            self._held |= found
            start_again(f"the model changes its argument {min(found)}", min(found))

    def outputs(self, real: RealTensors) -> list[Node]:
        """One for each of `written`, at the end of a run."""
        if not self._held:
            self._added = self._added or []
            return []
        inputs = {path: leaf for path, (leaf, _) in self._inputs.items() if leaf.path[0] in self._held}
        now = inputs | self._tensors(name for name in self._given if name in self._held)
        added = [path for path in now if path not in inputs]
        self._added = added if self._added is None else self._added
        if added != self._added:
            raise Unsupported("This path leaves other tensors in the arguments than the example's does.")
        indices = {path: index for index, path in enumerate(self._inputs)}
        changed = {path for path in now if path in added or self._is_changed(path, now[path], real)}
        if not changed <= self.written.keys():
            paths = (path for path in now if path in changed or path in self.written)
            self.written = {path: WrittenArgument(path, now[path].name, indices.get(path)) for path in paths}
            start_again(f"the call's writes to {min(changed)} are outputs", max(changed))
        return [real.node(as_tensor(now[path].value)) for path in self.written]

    def _is_changed(self, path: str, leaf: Leaf, real: RealTensors) -> bool:
        node = _view(leaf).node if is_data_array(leaf.value) else real.node(as_tensor(leaf.value))
        return node is not self._inputs[path][1]


def _view(leaf: Leaf) -> View:
    view: View = (leaf.value.tensor if is_data_array(leaf.value) else leaf.value).stands_for
    return view


def _chosen_among(choices: Iterable[Node]) -> set[Node]:
    found, todo = set[Node](), list(choices)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.inputs[1:] if node.op is prims.BRANCH else ()
    return found
