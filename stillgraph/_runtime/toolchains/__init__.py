"""Accelerator toolchains that build a file, and mostly run it, with no accelerator at hand.

Each has a driver here, `for_NAME.py`, with one function:

    build(path) -> (run, parts)

`run` takes the inputs by name and gives the outputs in order; it is None where running takes hardware. `parts` lists
the partitions, each as whether it is on the device and the names and operators of its nodes; it is empty for a
toolchain that takes a graph whole or not at all. Drivers run in a process of their own, which may be of another
environment, so they import nothing of stillgraph.
"""
