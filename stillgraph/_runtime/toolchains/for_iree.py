"""IREE's compiler, for a CPU."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from iree import compiler, runtime

_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-stack-allocation-limit=1048576",  # a long TopK needs it
    "--mlir-print-op-on-diagnostic=false",
]


def build(path: str, chip: str) -> tuple[Any, Any]:
    save(path, chip)
    return load("saved/model.vmfb", chip)


def save(path: str, chip: str) -> tuple[Any, Any]:
    subprocess.run([sys.executable, "-m", "iree.compiler.tools.import_onnx", path, "-o", "model.mlir"], check=True)
    flags = [*_FLAGS, f"--iree-llvmcpu-target-cpu={chip}"]
    if chip != "host":
        flags.append(
            f"--iree-llvmcpu-target-triple={'x86_64' if chip.startswith('x86') else 'aarch64'}-unknown-linux-gnu"
        )
    try:
        compiler.compile_file("model.mlir", output_file="saved/model.vmfb", extra_args=flags)
    except compiler.CompilerToolError as error:
        raise RuntimeError(next((x for x in str(error).splitlines() if "error:" in x), error)) from None
    return None, []


def load(path: str, chip: str) -> tuple[Any, Any]:
    context = runtime.SystemContext(config=runtime.Config("local-sync"))
    module = runtime.VmModule.copy_buffer(context.instance, Path(path).read_bytes())
    context.add_vm_module(module)
    main = context.modules.module[next(x for x in module.function_names if not x.startswith("__") and "$" not in x)]

    def run(feed: dict[str, Any]) -> list[Any]:
        results = main(*feed.values())
        return [np.array(x.to_host()) for x in (results if isinstance(results, (tuple, list)) else [results])]

    return run, []
