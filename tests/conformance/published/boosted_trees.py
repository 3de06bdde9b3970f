"""A file with three boosted trees as one TreeEnsembleClassifier node, as converters of classical models write it."""

import torch
from conformance.seeds import generator, onnx_file
from onnx import TensorProto, helper


def build():
    g = generator()
    nodes = [(tree, n) for tree in range(3) for n in range(7)]  # full trees of depth 2
    leaves = [(tree, n, label) for tree, n in nodes if n > 2 for label in range(3)]
    node = helper.make_node(
        "TreeEnsembleClassifier",
        ["rows"],
        ["label", "chances"],
        domain="ai.onnx.ml",
        post_transform="SOFTMAX",
        classlabels_int64s=[0, 1, 2],
        nodes_treeids=[t for t, _ in nodes],
        nodes_nodeids=[n for _, n in nodes],
        nodes_featureids=torch.randint(5, (21,), generator=g).tolist(),
        nodes_values=(torch.randn(21, generator=g) / 2).tolist(),
        nodes_modes=["BRANCH_GT" if n < 3 else "LEAF" for _, n in nodes],
        nodes_truenodeids=[2 * n + 2 if n < 3 else 0 for _, n in nodes],
        nodes_falsenodeids=[2 * n + 1 if n < 3 else 0 for _, n in nodes],
        class_treeids=[t for t, _, _ in leaves],
        class_nodeids=[n for _, n, _ in leaves],
        class_ids=[c for _, _, c in leaves],
        class_weights=torch.randn(len(leaves), generator=g).tolist(),
    )
    value = helper.make_tensor_value_info
    graph = helper.make_graph(
        [node],
        "trees",
        [value("rows", TensorProto.FLOAT, ["n", 5])],
        [value("label", TensorProto.INT64, ["n"]), value("chances", TensorProto.FLOAT, ["n", 3])],
    )
    return onnx_file(
        helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", 15), helper.make_opsetid("ai.onnx.ml", 2)]
        )
    )


def samples():
    g = generator()
    return [(torch.randn(6, 5, generator=g) + shift,) for shift in (0, 3, -3, 0.5)]
