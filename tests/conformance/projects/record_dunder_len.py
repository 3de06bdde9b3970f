"""A record of columns that checks their lengths by calling __len__ by name. Each count takes a path of its own."""

import torch


class Record:
    def __init__(self, **columns):
        self.columns = {}
        for name, column in columns.items():
            assert not self.columns or len(self) == len(column)
            self.columns[name] = column

    def __len__(self):
        return next(iter(self.columns.values())).__len__()

    def where(self, keep):
        return Record(**{name: column[keep] for name, column in self.columns.items()})


class Model(torch.nn.Module):
    def forward(self, boxes, scores):
        found = Record(boxes=boxes, scores=scores).where(scores > 0.5)
        found = found.where(found.columns["boxes"][:, 2] > 0.3)
        return found.columns["boxes"], found.columns["scores"]


def build():
    return Model()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.rand(300, 4, generator=g), torch.rand(300, generator=g) * s) for s in (1, 0.8, 2, 0.1)]
