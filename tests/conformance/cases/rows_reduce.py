"""Statistics of the log-probabilities of confident frames. Every value is negative, so a
zero padding row would win max and argmax. Eager cannot reduce an empty selection."""

import torch
from conformance.cases._inputs import scores_passing
from torch import nn


class FrameStatistics(nn.Module):
    def forward(self, log_probs, confidence):
        rows = log_probs[confidence > 0.5]
        best, where = rows.max(dim=0)
        return {
            "best": best,
            "where": where,
            "flat_argmax": rows.argmax(),
            "mean": rows.mean(dim=0),
            "var": rows.var(dim=0, unbiased=False),
            "prod": rows.prod(dim=0),
            "logsumexp": rows.logsumexp(dim=0),
        }


def build() -> torch.nn.Module:
    return FrameStatistics().eval()


def samples() -> list[tuple[torch.Tensor, ...]]:
    g = torch.Generator().manual_seed(0)

    def sample(count):
        return -0.5 - torch.rand(12, 4, generator=g), scores_passing(g, 12, count)

    # typical, one, everything, two, all but one, none
    return [sample(5), sample(1), sample(12), sample(2), sample(11), sample(0)]
