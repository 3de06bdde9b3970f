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
    file: str | None = None  # that `build` hands over; None if the toolchain reads ONNX itself
    chips: tuple[str, ...] = ("any",)  # the default first

    def obstacle_to_running(self, chip: str) -> str | None:
        """What keeps its own file from running on this machine."""
        if self.name == "rknn":
            return "RKNN's simulator does not read .rknn files"
        if self.name == "iree" and chip != "host":
            return f"it is compiled for {chip}"
        return None if self.runs else "an engine takes a GPU"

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


_SNAPDRAGONS = ("sm8650", "sm8450", "sm8475", "sm8550", "sm8750", "sm8850", "sc8380xp", "qcs9100")
_ALL = (
    Toolchain(
        "qnn",
        "onnxruntime_qnn",
        computes_in_float16=True,
        takes_int64_inputs=False,
        file="model.onnx",
        chips=_SNAPDRAGONS,
    ),
    Toolchain(
        "tensorrt-rtx",
        "tensorrt_rtx",
        runs=False,
        file="model.engine",
        chips=("any", "sm75", "sm80", "sm86", "sm89", "sm120"),
    ),
    Toolchain("tract", "tract"),
    Toolchain("openvino", "openvino", takes_int64_inputs=False, file="model.xml"),
    Toolchain(
        "iree",
        "iree",
        file="model.vmfb",
        chips=("host", "x86-64-v3", "x86-64-v4", "cortex-a53", "cortex-a72", "cortex-a76"),
    ),
    Toolchain("litert", "onnx2tf ai_edge_litert", takes_int64_inputs=False, is_apart=True, file="model.tflite"),
    Toolchain(
        "rknn",
        "rknn",
        computes_in_float16=True,
        takes_int64_inputs=False,
        is_apart=True,
        file="model.rknn",
        chips=("rk3588", "rk3562", "rk3566", "rk3568", "rk3576", "rv1126b"),
    ),
)
TOOLCHAINS = {toolchain.name: toolchain for toolchain in _ALL}
