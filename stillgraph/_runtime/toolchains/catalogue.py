"""Which toolchains there are, and whether each is installed."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec


@dataclass(frozen=True)
class Toolchain:
    name: str  # also of its target and its extra
    modules: str
    runs: bool = True
    computes_in_float16: bool = False
    takes_int64_inputs: bool = True  # else they are cut to 32 bits, before the file can see that
    is_apart: bool = False  # its requirements conflict with ours

    @property
    def variable(self) -> str:
        """Names the Python of another environment, in which the toolchain is installed."""
        return f"STILLGRAPH_{self.name.upper().replace('-', '_')}_PYTHON"

    @property
    def python(self) -> str:
        return os.environ.get(self.variable) or sys.executable

    @property
    def is_installed(self) -> bool:
        return bool(os.environ.get(self.variable)) or all(map(find_spec, self.modules.split()))

    @property
    def way_to_install(self) -> str:
        if self.is_apart:
            return (
                f"It needs an environment of its own. Run `make .toolchains/{self.name}` in a clone of stillgraph, "
                f"and set {self.variable} to the bin/python there."
            )
        return f'Run `pip install "stillgraph[{self.name}]"`.'


_ALL = (
    Toolchain("qnn", "onnxruntime_qnn", computes_in_float16=True, takes_int64_inputs=False),
    Toolchain("tensorrt-rtx", "tensorrt_rtx", runs=False),
    Toolchain("tract", "tract"),
    Toolchain("openvino", "openvino", takes_int64_inputs=False),
    Toolchain("iree", "iree"),
    Toolchain("litert", "onnx2tf ai_edge_litert", takes_int64_inputs=False, is_apart=True),
    Toolchain("rknn", "rknn", computes_in_float16=True, takes_int64_inputs=False, is_apart=True),
)
TOOLCHAINS = {toolchain.name: toolchain for toolchain in _ALL}
