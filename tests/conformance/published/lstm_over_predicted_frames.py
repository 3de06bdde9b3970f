"""Kokoro in small: an LSTM over frames whose number the data decides. The example has 15 frames."""

import tempfile
import warnings

import torch
from conformance.seeds import generator, seeded


class Stretcher(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 4, bidirectional=True)

    def forward(self, x, durations):
        frames = torch.arange(durations.clamp(1, 500).sum())
        pick = (frames[:, None] >= durations.cumsum(0)).sum(1).clamp(max=4)
        return self.lstm(x[pick][:, None])[0]


def build():
    path = tempfile.mkdtemp() + "/source.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(seeded(Stretcher), samples()[0], path, dynamo=False, opset_version=17)
    return path


def samples():
    g = generator()
    return [(torch.randn(5, 4, generator=g), torch.tensor(d)) for d in ([3, 3, 3, 3, 3], [1, 2, 1, 4, 2])]
