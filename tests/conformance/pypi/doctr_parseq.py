"""`recognition.parseq().decode_autoregressive`, which ends at the last letter"""

import torch
from conformance.pypi._weights import Calling
from doctr.models import recognition

PROJECT = "python-doctr"


def build():
    torch.manual_seed(0)
    net = recognition.parseq(vocab="abc", max_length=8, pretrained_backbone=False, exportable=False).eval()
    return Calling(lambda image: net.decode_autoregressive(net.feat_extractor(image)["features"][:, 1:]), net).eval()


def samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 3, 32, 128, generator=generator) * spread,) for spread in (1, 3, 0)]
