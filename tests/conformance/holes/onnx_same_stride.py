"""auto_pad SAME with a stride above the kernel: onnxruntime's padding turns negative."""

import tempfile

import onnx.parser
import torch

OPTIONS = {"dynamic_axes": {"x": {2: "t"}}, "capacity": {"t": 17}}
MAY_DECLINE = True


TEXT = """<ir_version: 8, opset_import: ["": 18]> g (float[1,1,t] x) => (float[1,1,u] y) {
    w = Constant<value=float[1,1,1]{2}>()
    y = Conv<strides=[4],auto_pad="SAME_UPPER">(x,w)
}"""
FOLDER = tempfile.TemporaryDirectory()


def build():
    onnx.save(onnx.parser.parse_model(TEXT), path := f"{FOLDER.name}/source.onnx")
    return path


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(1, 1, t) for t in (9, 12)]]
