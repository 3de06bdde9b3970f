"""What is proven of each entry of a list says nothing of a list without entries."""

import pytest
import torch
from support import judge, ordinary

LISTS = {
    "ones": "torch.ones(len(kept), dtype=torch.long)",
    "places": "(x[:3] > 0).nonzero()[:, 0] + 1",
    "classes": "torch.stack([kept, -kept], 1).argmax(1) + 1",
}
QUESTIONS = [
    "(ids > 0).any()",
    "(ids < 0).all()",
    "ids.any(0)",
    "(ids[None] * 0).all(1)",
    "(ids > 0).sum() + (ids > 0).prod() + ids.count_nonzero()",
    "torch.isin(torch.ones(2, dtype=torch.long), ids)",
    "torch.tensor([torch.equal(ids, -ids), torch.allclose(ids * 0, ids), 1 in ids])",
    "x if (ids > 0).any() else -x",
    "torch.zeros(int(ids.max()) + 1) + ids.min()",
    "ids.unique().sum() + ids.bincount().sum()",
    "torch.searchsorted(ids.clamp(max=1), torch.tensor([0, 9]))",
    "torch.zeros(4, dtype=torch.long).scatter_reduce(0, ids, ids, 'amax', include_self=False)",
]


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("ids", LISTS)
def test_questions_about_a_list_that_may_be_empty(ids, question, path):
    text = f"def model(x):\n    kept = x[:3][x[:3] > 0]\n    ids = {LISTS[ids]}\n    return {question}"
    exec(text, names := {"torch": torch})
    judge.check(names["model"], ordinary.SAMPLES, path)
