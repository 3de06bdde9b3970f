"""Lets one run take both sides of a branch.

When a side has come as far as the stop at which the other may arrive, the run puts its state back, and the frame jumps
to the other side. The state is then described again, and the run counts only if it is the one that was left.
"""
