"""`rigid_points_registration` of the confident points, and `rotmat_to_unitquat`"""

import roma
import torch

PROJECT = "roma"


def build():
    def pose(model, seen, confidence):
        is_sure = confidence > 0.3
        rotation, shift = roma.rigid_points_registration(model[is_sure], seen[is_sure], confidence[is_sure])
        return roma.rotmat_to_unitquat(rotation), shift

    return pose


def samples():
    torch.manual_seed(0)
    clouds = torch.randn(4, 30, 3)
    return [(x, x @ roma.random_rotmat() + 1 + 0.01 * torch.randn(30, 3), torch.rand(30)) for x in clouds]
