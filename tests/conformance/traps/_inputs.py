"""Samples that several traps share."""

import torch


def rows_of_four():
    return [
        (torch.tensor(row),)
        for row in ([3.0, 1, 0, -1], [0.0, 4, 1, 2], [-1.0, 0, 2, 1], [-1.0, -2, -3, -5], [1.0, 2, 3, 5])
    ]


def both_sides_of_two_branches():
    """The first sample takes the first branch and skips the second."""
    return [
        (torch.tensor([a, b, 1.0, -0.7, 0.4, 2.5]),) for a, b in [(1.0, -1.0), (1.0, 1.0), (-1.0, -1.0), (-1.0, 1.0)]
    ]
