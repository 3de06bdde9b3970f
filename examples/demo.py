"""Exports a trained detector, checks it on photos, and draws both sides' boxes. Writes to build/demo/."""

import shlex
import subprocess
import sys
from pathlib import Path

EXAMPLES, FOLDER, DETR = Path(__file__).resolve().parent, Path("build/demo"), "facebook/detr-resnet-50"


def why_no_detr() -> str | None:
    try:
        from huggingface_hub import hf_hub_download

        for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
            hf_hub_download(DETR, file)
    except Exception as error:  # the hub's client has errors of many kinds
        return type(error).__name__
    return None


FOLDER.mkdir(parents=True, exist_ok=True)
model = [f"hf:{DETR}", "--samples", str(EXAMPLES / "photos")]
if reason := why_no_detr():
    print(f"{DETR} cannot be downloaded ({reason}).", file=sys.stderr)
    print("In its place, the tutorial's detector is trained here, on discs that are drawn on photos.", file=sys.stderr)
    subprocess.run([sys.executable, EXAMPLES / "tutorial" / "train.py"], cwd=FOLDER, check=True)
    model = [f"{EXAMPLES / 'tutorial' / 'model.py'}:DiscDetector", "--arg", "num_classes=2"]
    model += ["--weights", str(FOLDER / "checkpoint.pt"), "--samples", str(FOLDER / "samples")]
command = ["stillgraph", "export", *model, "-o", str(FOLDER / "detector.onnx"), "--picture", str(FOLDER / "boxes.jpg")]
print(f"$ {shlex.join(command)}", flush=True)
sys.exit(subprocess.run([sys.executable, "-m", *command]).returncode)
