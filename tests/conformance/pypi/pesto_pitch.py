"""`load_model("mir-1k_g7", step_size=10)(audio)`, with its trained weights"""

import pesto
import torch

PROJECT = "pesto-pitch"


def build():
    return pesto.load_model("mir-1k_g7", step_size=10.0, sampling_rate=16000).eval()


def samples():
    time = torch.arange(16000) / 16000
    noise = torch.randn(16000, generator=torch.Generator().manual_seed(0)) / 20
    return [((time * pitch * 2 * torch.pi).sin() + noise,) for pitch in (220, 330, 95)]
