"""Losses whose decomposition is wrong in a release of torch that we support."""

from __future__ import annotations

import torch
from torch import Tensor

from stillgraph.exporters.lowering.registry import composes

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`


@composes("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1. The decomposition of torch 2.11 counts the slots after that too."""
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = scores.shape[1]
    is_label = ((labels == -1).cumsum(1) == 0)[:, :, None]
    is_target = ((labels[:, :, None] == torch.arange(classes, device=x.device)) & is_label).any(1)
    margins = (1 - scores.gather(1, labels.clamp(min=0))[:, :, None] + scores[:, None]).clamp(min=0)
    losses = margins.where(is_label & ~is_target[:, None], 0).sum((1, 2)) / classes
    loss = losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM or x.dim() < 2 else losses
    return loss, is_target.to(x.dtype).reshape(target.shape)
