"""Piper with a varying number of phonemes, from which the data decides the number of frames."""

import torch
from huggingface_hub import hf_hub_download

OPTIONS = {"dynamic_axes": {"input": {1: "phonemes"}}, "capacity": {"phonemes": 96}}


def build():
    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def samples():
    g = torch.Generator().manual_seed(0)
    return [
        (torch.randint(14, 40, (1, n), generator=g), torch.tensor([n]), torch.tensor([0.0, 1.0, 0.0])) for n in (80, 30)
    ]
