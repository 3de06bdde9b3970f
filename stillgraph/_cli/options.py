"""Options that several commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Option

from stillgraph._base.errors import UsageError
from stillgraph._base.staging import require_distinct, staging
from stillgraph._base.targets import TARGETS

MODEL_FORMS = (
    "hf:NAME, timm:NAME, ultralytics:FILE, torchvision:NAME, package.module:factory, file.py:factory or an ONNX file"
)

Args = Annotated[
    list[str] | None, Option("--arg", metavar="NAME=VALUE", help="An argument of the factory, or of a model by name.")
]
Weights = Annotated[str | None, Option(metavar="FILE|NAME", help="A checkpoint, or torchvision's weights (DEFAULT).")]
WeightsKey = Annotated[
    str | None, Option(metavar="KEY", help="The key or prefix of the model to load, if the checkpoint has several.")
]
InOnnxExport = Annotated[
    bool, Option("--in-onnx-export", help="Make torch.onnx.is_in_onnx_export() true for the model.")
]
Like = Annotated[
    str | None,
    Option(metavar="NAME", help="Build torchvision's variant for these weights (DEFAULT), with no download."),
]
Samples = Annotated[
    list[Path] | None,
    Option(
        "--samples",
        metavar="PATH",
        help="An image, a .npy, .npz or .pt file, or a folder. For hf:NAME, also .txt and .wav.",
    ),
]
Picture = Annotated[Path | None, Option(metavar="FILE.png", help="Draw eager's boxes and the file's on the samples.")]
Providers = Annotated[
    list[str] | None,
    Option(
        "--provider",
        metavar="NAME",
        help="cpu (the default), cuda, tensorrt, webgpu, gpu, or a toolchain such as qnn or tract.",
    ),
]
Tolerance = Annotated[float | None, Option(help="The allowed error, as a share of each output's magnitude.")]
Fit = Annotated[str | None, Option(metavar="letterbox|stretch", help="How photos get the graph's size (letterbox).")]
Hooks = Annotated[
    list[Path] | None, Option("--hooks", metavar="FILE.py", help="A file with @stillgraph.hook functions.")
]
TargetName = Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(TARGETS)}.")]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks, and verify the graph after each pass.")]


def is_file_name(model: str) -> bool:
    """Else it names a factory."""
    return ":" not in model or Path(model).is_file() or model.lower().endswith(".onnx")


def checked_fit(fit: str | None) -> str | None:
    if fit not in (None, "letterbox", "stretch"):
        raise UsageError(f"--fit is letterbox or stretch, not {fit!r}.")
    return fit


def require_picture_name(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise UsageError(f"--picture writes a .png, .jpg or .webp file; got {path}.")


def require_writable(written: Sequence[Path | None]) -> None:
    """So that it is told before the work, and not after."""
    for path in filter(None, written):
        with staging(path):
            pass


def require_no_source(written: Sequence[Path | None]) -> None:
    """Once the model is built: an output must not replace a Python file that was imported for it."""
    existing = [path for path in written if path and path.exists()]
    modules = [module for module in list(sys.modules.values()) if isinstance(module, ModuleType)] if existing else []
    require_distinct(existing, [vars(module).get("__file__") for module in modules])
