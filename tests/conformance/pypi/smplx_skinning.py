"""`lbs` and `find_dynamic_lmk_idx_and_bcoords`: a body's vertices, and the landmarks that its pose shows"""

import torch
from smplx import lbs

PROJECT = "smplx"


def build():
    torch.manual_seed(0)
    template, shapes, corrections = torch.randn(60, 3), torch.randn(60, 3, 4) / 10, torch.randn(36, 180) / 10
    regressor, skin, parents = (
        torch.rand(5, 60).softmax(1),
        torch.rand(60, 5).softmax(1),
        torch.tensor([-1, 0, 1, 1, 2]),
    )
    faces, contours, weights = torch.randint(60, (40, 3)), torch.randint(40, (79, 6)), torch.rand(79, 6, 3)

    def body(betas, pose):
        vertices, joints = lbs.lbs(betas, pose, template, shapes, corrections, regressor, parents, skin)
        shown = lbs.find_dynamic_lmk_idx_and_bcoords(vertices, pose, contours, weights, torch.tensor([2, 1, 0]))
        return vertices, joints, lbs.vertices2landmarks(vertices, faces, *shown)

    return body


def samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 4, generator=generator), torch.randn(1, 15, generator=generator) * x) for x in (0.2, 1, 0)]
