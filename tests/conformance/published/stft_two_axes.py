"""A file that gives STFT a real signal without the last axis of size 1, which onnxruntime accepts."""

import torch
from conformance.seeds import generator, onnx_file

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
power (float[1, 200] wave) => (float[1, frames, 17] energy) {
    spectrum = STFT(wave, hop, window)
    energy = ReduceSumSquare<axes = [-1], keepdims = 0>(spectrum)
}
"""


def build():
    return onnx_file(GRAPH, hop=8, window=torch.hann_window(32).numpy())


def samples():
    g = generator()
    return [(torch.randn(1, 200, generator=g) * s,) for s in (1, 0, 0.1, 3)]
