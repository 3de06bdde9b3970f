"""Files in the order of ties that onnxruntime's `TopK` has on CUDA, played on the CPU."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from support import judge
from support.models import random_boxes
from torchvision.ops import nms

import stillgraph

THREADS = 256


def take_ties_thread_by_thread(path):
    """Each `TopK` reads its axis in the order of the places modulo 256."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True)
    graph, nodes = model.graph, []
    shapes = {v.name: v.type.tensor_type.shape.dim for v in (*graph.input, *graph.value_info)}
    for at, node in enumerate(graph.node):
        if node.op_type != "TopK":
            nodes.append(node)
            continue
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1)
        order = np.argsort(np.arange(shapes[node.input[0]][axis].dim_value) % THREADS, kind="stable")
        graph.initializer.append(numpy_helper.from_array(order, f"order{at}"))
        nodes += [
            helper.make_node("Gather", [node.input[0], f"order{at}"], [f"dealt{at}"], axis=axis),
            node,
            helper.make_node("Gather", [f"order{at}", f"places{at}"], [node.output[1]]),
        ]
        node.input[0], node.output[1] = f"dealt{at}", f"places{at}"
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    onnx.save(model, path)


MODELS = {
    "nms": lambda boxes, scores: nms(boxes, scores, 0.5)[:100],
    "nms of a filter": lambda boxes, scores: nms(boxes[scores > 0.3], scores[scores > 0.3], 0.5),
    "stable sort": lambda boxes, scores: scores.argsort(stable=True),
}


@pytest.mark.parametrize(("target", "outcome"), [(None, "exact"), ("cuda", "exact"), ("webgpu", "flagged")])
@pytest.mark.parametrize("name", MODELS)
def test_tied_scores(name, target, outcome, path):
    boxes, scores = random_boxes(600, 300.0), torch.randperm(600) / 600
    stillgraph.export(MODELS[name], (boxes, scores), path, target=target, verify=False)
    take_ties_thread_by_thread(path)
    file = judge.File(path)
    assert file.outcome(MODELS[name], (boxes, scores)) == "exact"
    assert file.outcome(MODELS[name], (boxes, (scores * 9).round() / 9)) == outcome


def best_of(scores):
    return scores.argsort(stable=True, descending=True)[:300]


def beside_a_network(scores):
    return best_of(scores), torch.conv2d(scores.view(1, 1, 20, 30).repeat(1, 64, 4, 4), torch.ones(64, 64, 3, 3))


@pytest.mark.parametrize(
    ("model", "target", "at_the_cut"),
    [(best_of, "cuda", "exact"), (beside_a_network, None, "exact"), (best_of, None, "flagged")],
)
def test_ties_at_the_cut_are_mended_unless_that_costs_much_with_no_target(model, target, at_the_cut, path):
    scores = torch.randperm(600, generator=torch.Generator().manual_seed(0)).float()
    stillgraph.export(model, (scores,), path, target=target, verify=False)
    assert judge.File(path).outcome(model, (scores // 70,)) == "exact"
    take_ties_thread_by_thread(path)
    assert judge.File(path).outcome(model, (scores // 50,)) == "exact"  # the cut falls between two values
    assert judge.File(path).outcome(model, (scores // 70,)) == at_the_cut
