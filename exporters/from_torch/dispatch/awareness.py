"""Notices code that is written for torch's own exporter."""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

import torch

from stillgraph._heap.watch import Watcher
from stillgraph._python.origins import current_line, line_from, owner


class ExportAwareness:
    """Collects a warning for each such line."""

    def __init__(self, watcher: Watcher) -> None:
        self._found: dict[str, None] = {}
        watcher.on_entry[id(torch.onnx.is_in_onnx_export.__code__)] = self._on_question

    @property
    def warnings(self) -> list[str]:
        return list(self._found)

    def _on_question(self, frame: FrameType) -> None:
        if frame.f_back and owner(frame.f_back.f_code.co_filename) != "torch" and not torch.onnx.is_in_onnx_export():
            self._found[
                f"{current_line()} asks torch.onnx.is_in_onnx_export(), which is false here, as in eager; "
                "in_onnx_export=True, or --in-onnx-export, makes it true for the file and for its reference"
            ] = None

    def on_new_code(self, frame: FrameType) -> None:
        for function in _subclasses(torch.autograd.Function) if frame.f_code.co_name == "forward" else ():
            if (
                hasattr(function, "symbolic")
                and getattr(inspect.unwrap(function.forward), "__code__", None) is frame.f_code
            ):
                self._found[
                    f"{line_from(frame.f_back)} calls {function.__name__}, whose `symbolic` is not used: "
                    "the file computes its `forward`, as eager does"
                ] = None


def _subclasses(kind: Any) -> list[Any]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]
