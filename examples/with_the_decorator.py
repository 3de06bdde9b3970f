"""An ordinary export script, with one line added."""

import torch
from blobs import BlobDetector, photos

import stillgraph


@stillgraph.static_export(samples=photos()[1:])
def export(path: str) -> None:
    torch.onnx.export(BlobDetector(), (photos()[0],), path, input_names=["image"], opset_version=13, dynamo=False)


export("blobs.onnx")
print(stillgraph.load("blobs.onnx")(photos()[0].numpy()))
