"""Stores the weights of products in blocks of 4 bits, in the form that onnxruntime runs in its own kernel for those.

Before: `MatMul(x, w)`. After: `MatMul(x, DequantizeLinear(levels, scales, zero_points, axis=0, block_size=32))`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.nn.functional import normalize, pad

from stillgraph._base.errors import RefusalError
from stillgraph._sources.generation.recording import Recording
from stillgraph._sources.generation.steps import Steps
from stillgraph.exporters.generation.weights import Replacement, is_lookup, is_product, matrix_in

_BLOCK = 32
_MOST_IN_FLOAT32 = 0.25  # of the weights; with more, most of the file would be float32
_SHRINKINGS = (1.0, 0.97, 0.94, 0.9, 0.85)  # of a block's range, of which the best is taken
_ENTRIES_AT_A_TIME = 1 << 19
_TOKENS_OF_A_PROMPT = 256
_LEAST_IMPORTANCE = 0.01  # of the mean, for a channel that the prompts leave silent


class _Blocks(NamedTuple):
    levels: ir.TensorProtocol
    scales: ir.TensorProtocol
    zero_points: ir.TensorProtocol


class Int4:
    """The output layer and the embeddings get 8 bits: an error there reaches the logits whole."""

    def __init__(self, steps: Steps, recordings: Sequence[Recording]) -> None:
        logits = recordings[0].steps[0].logits
        assert logits is not None
        self._vocabulary, self._importance = len(logits), _importance(steps, recordings)
        self._done: dict[Any, tuple[torch.Tensor, Any]] = {}  # each holds its matrix, so that no other gets its address

    def __call__(self, model: ir.Model) -> None:
        for node in list(model.graph):
            if is_product(node) and (matrix := matrix_in(node.inputs[1])) is not None:
                self._multiply(Replacement(model.graph, node), node, matrix)
            elif is_lookup(node) and (matrix := matrix_in(node.inputs[0])) is not None:
                self._look_up(Replacement(model.graph, node), node, matrix)
        tensors = [x.const_value for x in model.graph.initializers.values() if x.const_value is not None]
        left = sum(x.size for x in tensors if x.dtype == ir.DataType.FLOAT and len(x.shape) > 2)
        if (share := left / max(sum(x.size for x in tensors), 1)) > _MOST_IN_FLOAT32:
            raise RefusalError(
                f"int4 is for matrices, and {share:.0%} of the weights would stay in float32, as stacked experts and "
                "convolutions do. Leave out the precision."
            )

    def _once(self, matrix: torch.Tensor, quantise: Any, *options: Any) -> Any:
        key = quantise, matrix.data_ptr(), matrix.shape, matrix.stride()
        if key not in self._done:
            self._done[key] = matrix, quantise(matrix, *options)
        return self._done[key][1]

    def _multiply(self, new: Replacement, node: ir.Node, matrix: torch.Tensor) -> None:
        (x, _, *bias), (depth, columns) = node.inputs, matrix.shape
        importance = self._importance.get((matrix.data_ptr(), depth), torch.ones(depth))
        blocks = self._once(matrix, _in_blocks, 8 if columns == self._vocabulary else 4, importance)
        for user in [user for user, _ in node.outputs[0].uses() if user.op_type == "Relu"]:
            user.op_type = "Max"  # onnxruntime takes a `Relu` there for a part of another pattern, and fuses nothing
            user.resize_inputs(2)
            user.replace_input_with(1, new.stored(ir.tensor(0.0, ir.DataType.FLOAT)))
        product = new.op("MatMul", x, new.op("DequantizeLinear", *map(new.stored, blocks), axis=0, block_size=_BLOCK))
        new.finish(new.op("Add", product, *bias) if bias else product)

    def _look_up(self, new: Replacement, node: ir.Node, table: torch.Tensor) -> None:
        levels, scales = (new.op("Gather", new.stored(x), node.inputs[1]) for x in self._once(table, _by_rows))
        new.finish(new.op("Mul", new.op("Cast", levels, to=int(ir.DataType.FLOAT)), scales))


def _importance(steps: Steps, recordings: Sequence[Recording]) -> dict[tuple[int, int], torch.Tensor]:
    """For each matrix, by its address and depth, the mean square of each channel that it is multiplied with."""
    totals: dict[tuple[int, int], torch.Tensor] = {}

    def note(module: Any, args: tuple[Any, ...]) -> None:
        if args and isinstance(x := args[0], torch.Tensor) and x.is_floating_point() and x.numel():
            # Each token counts alike: the first of a prompt is often a thousand times larger.
            squares = normalize(x.reshape(-1, x.shape[-1]), dim=1).square().sum(0).nan_to_num().cpu()
            key = module.weight.data_ptr(), len(squares)
            totals[key] = totals.get(key, 0) + squares

    with contextlib.ExitStack() as undo:
        for module in steps.model.modules():
            if isinstance(weight := getattr(module, "weight", None), torch.Tensor) and weight.dim() == 2:
                undo.enter_context(module.register_forward_pre_hook(note))
        for recording in (x for x in recordings if not x.is_derived):
            text = recording.prompt.new_tensor([recording.steps[-1].sequence[:_TOKENS_OF_A_PROMPT]], dtype=torch.int64)
            answer = text[:, steps.start.shape[1] :].split(1, 1)
            steps.logits_along(*((recording.prompt, answer) if steps.has_encoder else (text, ())))
    return {key: total / total.mean() + _LEAST_IMPORTANCE for key, total in totals.items() if total.any()}


def _in_blocks(matrix: torch.Tensor, bits: int, importance: torch.Tensor) -> _Blocks:
    (depth, columns), spare = matrix.shape, -len(matrix) % _BLOCK
    weights, step = pad(importance, (0, spare)).view(-1, _BLOCK), max(_ENTRIES_AT_A_TIME // depth, 1)
    levels, scales = torch.empty(depth, columns, dtype=torch.uint8), torch.empty(len(weights), columns)
    zero_points = torch.empty_like(scales, dtype=torch.uint8)
    for start in range(0, columns, step):
        part = pad(matrix[:, start : start + step].T, (0, spare))
        found = _fitted(part.reshape(len(part), -1, _BLOCK), bits, weights)
        for whole, own in zip((levels, scales, zero_points), found, strict=True):
            whole[:, start : start + step] = own.flatten(1).T[:depth]
    dtype = ir.DataType.UINT4 if bits == 4 else ir.DataType.UINT8
    return _Blocks(ir.Tensor(levels.numpy(), dtype), ir.Tensor(scales.numpy()), ir.Tensor(zero_points.numpy(), dtype))


def _fitted(blocks: torch.Tensor, bits: int, importance: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The levels, scale and zero point of each block that give the least squared error, weighed by importance."""
    top, tiny = 2**bits - 1, torch.finfo(torch.float32).tiny
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    zero_point = (-low * top / (high - low).clamp(min=tiny)).round().clamp(0, top)
    best: list[torch.Tensor] = []
    for shrinking in _SHRINKINGS if bits == 4 else _SHRINKINGS[:1]:
        levels = (blocks / ((high - low) * shrinking / top).clamp(min=tiny)).round().add(zero_point).clamp(0, top)
        steps = levels - zero_point
        weighed = importance * steps
        scale = (weighed * blocks).sum(-1, keepdim=True) / (weighed * steps).sum(-1, keepdim=True).clamp(min=tiny)
        tried = [(importance * (steps * scale - blocks).square()).sum(-1, keepdim=True), levels, scale]
        best = [torch.where(tried[0] < best[0], a, b) for a, b in zip(tried, best, strict=True)] if best else tried
    return best[1].to(torch.uint8), best[2].clamp(min=tiny), zero_point.to(torch.uint8)


def _by_rows(table: torch.Tensor) -> tuple[ir.TensorProtocol, ir.TensorProtocol]:
    low, high = table.aminmax(dim=1, keepdim=True)
    scales = (torch.maximum(-low, high) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    levels, step = torch.empty(table.shape, dtype=torch.int8), max(_ENTRIES_AT_A_TIME // table.shape[1], 1)
    for whole, rows, scale in zip(levels.split(step), table.split(step), scales.split(step), strict=True):
        whole.copy_((rows / scale).round())
    return ir.Tensor(levels.numpy()), ir.Tensor(scales.numpy())
