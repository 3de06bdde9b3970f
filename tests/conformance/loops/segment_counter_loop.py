"""Paint each confident mask with the next id and list it, as panoptic and instance post-processing do.

The Python counter and list differ on each side, so paths never meet: 2**12 paths for 12 queries."""

import torch


class Paint(torch.nn.Module):
    def forward(self, masks, scores):
        canvas, segments = torch.zeros(masks.shape[1:]), []
        for query in range(len(scores)):
            if scores[query] > 0.5:
                segments.append({"id": len(segments) + 1, "score": scores[query].item()})
                canvas[masks[query] > 0] = len(segments)
        return canvas


def build():
    return Paint()


def samples():
    torch.manual_seed(0)
    return [(torch.randn(12, 8, 8), torch.rand(12)) for _ in range(4)]
