"""torch's quantize_dynamic, the usual CPU recipe for text models."""

import torch


def build():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).eval()
    return torch.ao.quantization.quantize_dynamic(net, {torch.nn.Linear}, dtype=torch.qint8)


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.randn(2, 16, generator=g),) for _ in range(3)]
