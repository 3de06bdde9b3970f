"""Computes the layers in int8, in the form that runtimes fuse: `QuantizeLinear` and `DequantizeLinear` around each.

Before: `relu(conv(x, w))`. After: `dq(q(relu(conv(dq(q(x)), dq(w8)))))`, with a scale for each channel of `w`.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping

import torch

from stillgraph._base.targets import Int8Form
from stillgraph.rewrites.analysis.cost import macs_of
from stillgraph.rewrites.ir import ops
from stillgraph.rewrites.ir import primitives as prims
from stillgraph.rewrites.ir.graph import Node, at, constant, rebuilt, remake
from stillgraph.rewrites.ir.primitives.record import Trait
from stillgraph.rewrites.legalize.precision import grids
from stillgraph.rewrites.legalize.precision.border import Border, Layer
from stillgraph.rewrites.legalize.precision.conversion import Conversion, Converted, Keep
from stillgraph.rewrites.legalize.precision.grids import Grid
from stillgraph.rewrites.legalize.precision.measuring import Samples, measured, noise_shares
from stillgraph.rewrites.legalize.precision.rows_in_int8 import product_in_int8
from stillgraph.rewrites.planning.limits import Planner

_CHEAP_SHARE = 0.01  # of all MACs; such a last layer gives floats, since the decisions gain more than the time loses


class ToInt8(Conversion):
    def __init__(self, border: Border, samples: Samples, form: Int8Form) -> None:
        self._border, self._form = border, form
        self._macs = sum(layer.macs for layer in border.layers)
        own = {node: found for node in border.users if (found := grids.OwnQuantiser.ending_at(node))}
        # One that the runtime cannot take stays arithmetic in floats, and a grid of ours follows it.
        self._own = {node: found for node, found in own.items() if found.grid.fits(form)}
        self._before_own = {found.x for found in self._own.values()}
        products = [call for call in border.layer_of if call.op is not prims.GATHER]
        fused = list(filter(_is_fused, products))
        in_int8 = fused if 2 * sum(map(macs_of, fused)) >= self._macs else products
        self._ends = {call: self._end_of(call) for call in in_int8}
        stored = [x for call, end in self._ends.items() for x in (self._read_by(call), end) if x]
        read = {call.inputs[0] for call in in_int8 if call.op is prims.CONV}
        skips = [x for x in border.network if x.op is prims.ADD and not read.isdisjoint(x.inputs)]
        self._sums = {end for x in skips if (end := self._end_of(x))}
        stored += self._sums
        gives_floats = not form.is_symmetric and "matmul" not in form.quantises_after and form.activation_bits == 8
        rows = {call.inputs[0] for call in fused if call.op is prims.MATMUL and gives_floats}
        self._spans, self._channels = measured(stored, rows, samples)
        self.out_of_range = {
            border.layer_of[call]: Keep.ARITHMETIC
            for call, end in self._ends.items()
            if not all(self._spans[x].is_finite for x in (self._read_by(call), end) if x)
        }
        if form.activation_bits > 8:  # the weights of a small last layer would then make most of the error
            last = {border.layer_of[call] for call in border.network_values}
            small = [x for x in border.layers if x in last and 0 < x.macs < _CHEAP_SHARE * self._macs]
            if sum(x.size for x in small) < _CHEAP_SHARE * sum(x.size for x in border.layers):
                self.out_of_range |= dict.fromkeys(small, Keep.ALL)
        self.converted_macs = sum(map(macs_of, in_int8))
        self._levels = functools.cache(self._levels_of)
        self._grid = functools.cache(self._grid_of)

    def _read_by(self, call: Node) -> Node:
        return call.inputs[call.inputs[0] is self._border.layer_of[call].weights]

    def _end_of(self, call: Node) -> Node | None:
        """The tensor that is stored in 8 bits after `call`. Runtimes fuse the two, with a ReLU between them."""
        border, end = self._border, call
        if call.op.name not in self._form.quantises_after or call in self._before_own:
            return None
        if border.is_read_by_decisions(call):
            is_cheap = self._form.may_give_floats and macs_of(call) < _CHEAP_SHARE * self._macs
            return None if is_cheap or self._own else call
        if len(users := border.users[call]) == 1 and users[0].op in (prims.RELU, prims.CLIP):
            end = users[0]
        is_before_own = end in self._before_own or (self._own and border.users[end][0] in self._before_own)
        return None if is_before_own else end

    def _grid_of(self, node: Node) -> Grid:
        """Entries that are only moved or chosen stay on their grid."""
        source = node
        while _only_chooses(source) and source not in self._ends.values():
            source = source.inputs[0]
        if source in self._own:
            return self._own[source].grid
        span = self._spans[source if source in self._ends.values() else node]
        return Grid.covering(span, self._form.is_symmetric, self._form.activation_bits)

    def _levels_of(self, layer: Layer, axis: int | None, top: int) -> tuple[Node, torch.Tensor]:
        """With no axis, there is one scale for all."""
        if axis is None:
            levels, scale = grids.weights_by_channel(layer.weights.value[None], 0, top)
            return constant(levels.value[0]), scale.view(())
        return grids.weights_by_channel(layer.weights.value, axis, top)

    def _takes_rows(self, call: Node) -> bool:
        return call.op is prims.MATMUL and _is_fused(call) and call.inputs[0] in self._channels

    def _on_rows(self, call: Node, x: Node, bias: torch.Tensor | float) -> Node:
        layer, given = self._border.layer_of[call], call.inputs[0]
        may_even, top = len(layer.calls) == 1 and not self._own, self._form.largest_weight
        return product_in_int8(x, layer.weights.value, bias, self._grid(given), self._channels[given], may_even, top)

    def _is_bias(self, node: Node, in_int8: Container[Node]) -> bool:
        """Whether it adds a constant vector to a product in int8 that nothing else reads."""
        if node.op is not prims.ADD or node in self._border.decisions:
            return False
        call, bias = node.inputs
        is_alone = call in in_int8 and self._takes_rows(call) and self._border.users[call] == [node]
        return is_alone and bias.is_constant and bias.shape == call.shape[-1:]

    def _call(self, call: Node, inputs: list[Node], keep: Keep) -> Node:
        layer = self._border.layer_of[call]
        place = call.inputs.index(layer.weights)
        if keep is Keep.ALL:
            return remake(call, inputs, call.shape)
        in_int8 = keep is Keep.NOTHING and call in self._ends
        top = self._form.largest_weight if keep is Keep.NOTHING and any(x in self._ends for x in layer.calls) else 127
        if in_int8 and self._takes_rows(call):
            return self._on_rows(call, inputs[0], 0.0)
        # onnxruntime's kernel takes one scale for a stack of matrices.
        is_stack = in_int8 and call.op is prims.MATMUL and layer.weights.rank > 2
        levels, scales = self._levels(layer, None if is_stack else _channel_axis(call, place), top)
        if call.op is prims.GATHER:
            rows, factors = (ops.gather(x, inputs[1], 0) for x in (levels, constant(scales)))
            return ops.mul(ops.cast(rows, torch.float32), factors)
        has_stored_bias = in_int8 and len(inputs) > 2 and inputs[2].is_constant and _is_fused(call)
        if has_stored_bias and self._form.activation_bits > 8:
            levels, scales = grids.with_room_for(inputs[2].value / self._grid(call.inputs[0]).scale, levels, scales)
        inputs = [*inputs[:place], grids.dequantized(levels, constant(scales)), *inputs[place + 1 :]]
        if in_int8:
            grid = self._grid(call.inputs[1 - place])
            inputs[1 - place] = grid.through(inputs[1 - place])
            if has_stored_bias and not self._form.is_symmetric:
                inputs[2] = grids.bias_on_grid(inputs[2], scales.flatten() * grid.scale)
        return remake(call, inputs, call.shape)

    def convert(self, kept: Mapping[Layer, Keep], planner: Planner) -> Converted:
        border = self._border
        in_int8 = {call for call in self._ends if border.layer_of[call] not in kept}
        ends = {self._ends[call] for call in in_int8} | {x for x in self._sums if self._spans[x].is_finite}
        # What a convolution reads, a skip connection reads from the same 8 bits, so that its sum is fused too.
        shared = {x.inputs[0] for x in in_int8 if x.op is prims.CONV} & border.network.keys() - self._own.keys()
        new: dict[Node, Node] = {}
        for node in border.users:
            with at(node.line):
                if node in border.layer_of:
                    made = self._call(
                        node, [new[x] for x in node.inputs], kept.get(border.layer_of[node], Keep.NOTHING)
                    )
                elif self._is_bias(node, in_int8):
                    call, bias = node.inputs
                    made = self._on_rows(call, new[call.inputs[0]], bias.value)
                elif node in self._own and node not in border.decisions:
                    made = self._own[node].through(new[self._own[node].x])
                else:
                    made = rebuilt(node, new)
                is_shared = node in shared and not any(border.layer_of.get(x) in kept for x in border.users[node])
                is_stored = node in ends or (is_shared and not border.is_read_by_decisions(node))
                new[node] = self._grid(node).through(made) if is_stored else made
        return Converted(border.program.mapped(new), {node: new[node] for node in border.network_values})

    def gains(self, samples: Samples) -> dict[tuple[Layer, Keep], float]:
        def alone(call: Node, keep: Keep) -> tuple[Node, Node]:
            made, end = self._call(call, list(call.inputs), keep), self._ends.get(call)
            if end and end is not call:
                made = remake(end, [made], end.shape)
            return end or call, self._grid(end).through(made) if end and keep is Keep.NOTHING else made

        layers, steps = self._border.layers, (Keep.NOTHING, Keep.ARITHMETIC)
        noise = noise_shares(
            {(x, keep): [alone(call, keep) for call in x.calls] for x in layers for keep in steps}, samples
        )
        gains = {(x, Keep.ARITHMETIC): noise[x, Keep.NOTHING] - noise[x, Keep.ARITHMETIC] for x in layers}
        return gains | {(x, Keep.ALL): noise[x, Keep.ARITHMETIC] for x in layers}


def _is_fused(call: Node) -> bool:
    """Few runtimes have an int8 kernel for other layers. They read floats, unless they are most of the network."""
    if call.op is prims.CONV:
        return not call.attrs["transposed"]
    return call.op is prims.MATMUL and call.inputs[1].is_constant and call.inputs[1].rank == 2


def _only_chooses(node: Node) -> bool:
    return node.has(Trait.MOVING) or node.op is prims.RELU or (node.op is prims.POOL and node.attrs["kind"] == "max")


def _channel_axis(call: Node, place: int) -> int:
    if call.op is prims.MATMUL:
        return call.inputs[place].rank - 2 + place
    return int(call.op is prims.CONV and call.attrs["transposed"])
