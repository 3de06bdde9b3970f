"""Resize with its default attributes, from 18 rows to 21, reads another row than onnxruntime."""

import tempfile

import onnx.parser
import torch

OPTIONS = {"dynamic_axes": {"x": {2: "h"}}, "capacity": {"h": 128}}
MAY_DECLINE = True


TEXT = """<ir_version: 8, opset_import: ["": 18]> g (float[1,1,h,2] x) => (float[1,1,21,2] y) {
    s = Constant<value=int64[4]{1,1,21,2}>()
    y = Resize(x,,,s)
}"""
FOLDER = tempfile.TemporaryDirectory()


def build():
    onnx.save(onnx.parser.parse_model(TEXT), path := f"{FOLDER.name}/source.onnx")
    return path


def samples():
    torch.manual_seed(1)
    return [(x,) for x in [torch.randn(1, 1, h, 2) for h in (9, 18)]]
