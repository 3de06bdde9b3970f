"""A published file with dynamic quantisation and a varying length, in which a value may round to the next level."""

import torch
from huggingface_hub import hf_hub_download

OPTIONS = {
    "dynamic_axes": {k: {1: "t"} for k in ("input_ids", "attention_mask", "token_type_ids")},
    "capacity": {"t": 32},
}


def build():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


def samples():
    x = torch.tensor([[101, 2023, 2003, 1037, 3231, 102]])
    return [(x, torch.ones_like(x), torch.zeros_like(x))]
