"""Seeded weights with which a detector finds something in a photo, and nothing in a blank frame."""

import torch
from torch import nn

LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)


def enliven(model, run, spread=lambda name: 1.0, bias=lambda name: 0.0):
    """Gives each layer's output on `run()` that spread around that bias. Where all is zero, the bias remains."""
    seen = set()

    def rescaling(name):
        def rescale(layer, _, output):
            if name not in seen and output.numel() > 1 and output.std() > 0:
                seen.add(name)
                factor = spread(name) / output.std()
                layer.weight.mul_(factor)
                return output * factor + bias(name)

        return rescale

    layers = {name: layer for name, layer in model.eval().named_modules() if isinstance(layer, LAYERS)}
    handles = [layer.register_forward_hook(rescaling(name)) for name, layer in layers.items()]
    with torch.no_grad():
        for layer in layers.values():
            nn.init.normal_(layer.weight, std=0.05)
            if layer.bias is not None:
                layer.bias.zero_()
        run()
        for name, layer in layers.items():
            if layer.bias is not None:
                layer.bias.add_(bias(name))
    for handle in handles:
        handle.remove()
    return model


class Calling(nn.Module):
    """A project's modules, and the call that its documentation shows."""

    def __init__(self, call, *modules):
        super().__init__()
        self.call, self.parts = call, nn.ModuleList(modules)

    def forward(self, *args):
        return self.call(*args)
