"""A file with a decoding Loop whose stop flag comes from an If: a scalar on one side, and of shape [1] on the other."""

import numpy as np
import torch
from conformance.seeds import onnx_file

GRAPH = """
<ir_version: 8, opset_import: ["" : 14]>
decode (float[3] start) => (float[3] end, int64 steps) {
    stopped, end, steps = Loop(most, yes, no, start, none) <body = turn (
        int64 i, bool go, bool stop, float[3] x, int64 n
    ) => (bool again, bool stop_next, float[3] y, int64 m) {
        y = Mul(x, half)
        m = Add(n, one)
        largest = ReduceMax<keepdims = 0>(y)
        small = Less(largest, half)
        stop_next = If(small) <
            then_branch = finish () => (bool done) { done = Identity(yes) },
            else_branch = proceed () => (bool same) { same = Or(stop, no_vector) }>
        again = Not(stop_next)
    }>
}
"""


def build():
    return onnx_file(
        GRAPH,
        most=np.int64(20),
        yes=True,
        no=False,
        no_vector=[False],
        none=np.int64(0),
        one=np.int64(1),
        half=np.float32(0.5),
    )


def samples():
    return [(torch.tensor([0.1, top, 0.2]),) for top in (10.0, 0.3, 100.0, 3.0)]
