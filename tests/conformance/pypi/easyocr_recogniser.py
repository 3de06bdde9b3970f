"""The recogniser as `Reader` prepares it for a CPU, with `quantize_dynamic`"""

import importlib.util
import sys

import torch

PROJECT = "easyocr"


def build():
    spec = importlib.util.find_spec("easyocr")  # its `__init__` would import the whole reader
    sys.modules.setdefault("easyocr", importlib.util.module_from_spec(spec))
    from easyocr.model.vgg_model import Model

    torch.manual_seed(0)
    net = torch.ao.quantization.quantize_dynamic(Model(1, 64, 32, 20).eval(), dtype=torch.qint8)
    return lambda image: net(image, None).softmax(2)


def samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 1, 64, 64, generator=generator) * spread,) for spread in (10, 30, 0)]
