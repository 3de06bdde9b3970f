"""The way from the stand-ins for tensors and numbers to NumPy's front end, which is built on them."""

from __future__ import annotations

from typing import Any

import torch

from stillgraph.rewrites.ir.graph import Node


class NumPy:
    """What a run provides, so that data can leave torch. `exporters/from_numpy/` implements it."""

    def array_over(self, tensor: torch.Tensor, dtype: Any = None) -> Any:
        """The stand-in for an array that holds this tensor. `dtype` is NumPy's, where torch lacks it."""
        raise NotImplementedError

    def array_for(self, value: Any) -> Any:
        """A stand-in as it is, or one for a copy of a real array. None if no tensor can hold its entries."""
        raise NotImplementedError

    def scalar(self, value: Node, kind: type) -> Any:
        """The stand-in for a scalar such as `np.float32`. Its node has the dtype of a Python number."""
        raise NotImplementedError

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One of NumPy's functions, on arguments that depend on the data."""
        raise NotImplementedError

    def operate(self, name: str, *operands: Any) -> Any:
        """Python's operator `name`."""
        raise NotImplementedError

    def divert(self, number: Node | None = None) -> None:
        """For when NumPy's own code asks a stand-in for its data, or for the value of `number`.

        Edits the model's instruction that led there, so that it comes to us, and starts the capture again. Returns
        if that cannot be done, or is not needed.
        """
        raise NotImplementedError
