"""Takes models through the toolchains, and rewrites their rows in targets.md. `make toolchain-table` runs it.

python docs/toolchains.py [TOOLCHAIN ...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import torch
import zoo
from torchvision.ops import batched_nms

import stillgraph
from stillgraph._api import verify
from stillgraph._base.manifest import Manifest
from stillgraph._runtime.onnx_files import metadata_of, read_model
from stillgraph._runtime.placement import Placement
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._runtime.toolchains.process import Built, ToolchainError
from stillgraph._verification import agreement
from stillgraph._verification.checker import Checker, Criteria

PAGE = Path(__file__).with_name("targets.md")
MODELS = ("post_process", "ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn")
ROWS = {  # the distribution, and what it runs on
    "qnn": ("onnxruntime-qnn", "Emulator of HTP v75"),
    "rknn": ("rknn-toolkit2", "Simulator of RK3588"),
    "tensorrt-rtx": ("tensorrt-rtx", "Not run"),
    "tract": ("tract", "CPU"),
    "openvino": ("openvino", "CPU"),
    "litert": ("ai-edge-litert", "CPU"),
    "iree": ("iree-base-compiler", "CPU"),
}
NOT_RUN = {("qnn", MODELS[2])}  # the emulator takes too long
LEAST_F1 = 0.97  # of a whole network in float16, as for a file of that precision


def post_process(boxes, scores, labels):
    passed = scores > 0.3
    boxes, scores, labels = boxes[passed], scores[passed], labels[passed]
    keep = batched_nms(boxes, scores, labels, 0.5)[:50]
    return boxes[keep], scores[keep], labels[keep]


def scene(seed, least, most, top_score=1.0, ties=False):
    """600 boxes around 12 objects. float16 holds the corners, and tells the scores apart."""
    g = torch.Generator().manual_seed(seed)
    corner, size = 300 * torch.rand(12, 2, generator=g), least + (most - least) * torch.rand(12, 2, generator=g)
    owner = torch.randint(12, (600,), generator=g)
    corner = corner[owner] + 0.3 * size[owner] * torch.rand(600, 2, generator=g)
    size = size[owner] * (0.8 + 0.4 * torch.rand(600, 2, generator=g))
    scores = (torch.randperm(600, generator=g) + 0.5) / 600 * top_score
    scores = (8 * scores).round() / 8 if ties else scores
    return (2 * torch.cat([corner, corner + size], 1)).round() / 2, scores, torch.randint(3, (600,), generator=g)


def subject(name):
    if name != "post_process":
        return zoo.build(name), [([photo],) for photo in zoo.photos()[:2]]
    kinds = [(20, 100), (280, 400), (20, 100, 1.0, True), (20, 100, 0.31), (20, 100, 0.1)]
    return post_process, [scene(seed, *kind) for seed, kind in enumerate(kinds)]


def placed(placement):
    return f"{placement.share:.0%} on the device" if placement and placement.fallen_back else "Whole"


def cell(toolchain, name, path):
    model, samples = subject(name)
    stillgraph.export(model, samples[0], path, target=toolchain.name)
    try:
        if not toolchain.runs or (toolchain.name, name) in NOT_RUN:
            return f"{placed(Placement.of(Built(toolchain, path).partitions))}, not run"
        checker, measures = Checker(path, [toolchain.name], Criteria()), []
        manifest = Manifest.read(metadata_of(read_model(path)), path)

        def measure(case, result, got):
            measures.extend(agreement.measures(case, got, manifest) if got else ())

        report = verify.run(checker, model, samples, derive=False, save_reference=None, observe=measure)
    except (ToolchainError, stillgraph.StillgraphError) as error:
        print(error, flush=True)
        return "Does not build"
    print(report, flush=True)
    verdict = {"pass": "right", "fail": "wrong", "unknown": "cannot tell"}[report.verdict]
    statuses = {sample.status for sample in report.samples}
    if "inexact" in statuses and statuses <= {"inexact", "pass"}:
        return f"{placed(report.providers[toolchain.name])}, flagged"
    if not measures:
        return "Does not run"
    paired = min(found.value for found in agreement.pooled(measures))
    if not report.passed and toolchain.computes_in_float16 and name != "post_process" and paired >= LEAST_F1:
        verdict = f"F1 {paired:.3f}"
    return f"{placed(report.providers[toolchain.name])}, {verdict}"


def version_of(toolchain):
    code = f"from importlib.metadata import version; print(version({ROWS[toolchain.name][0]!r}))"
    return subprocess.run([toolchain.python, "-c", code], check=True, capture_output=True, text=True).stdout.strip()


def main(names):
    is_wrong = False
    for toolchain in (TOOLCHAINS[name] for name in names or ROWS):
        with tempfile.TemporaryDirectory() as folder:
            cells = [cell(toolchain, name, Path(folder, "model.onnx")) for name in MODELS]
        start = f"| `{toolchain.name}` "
        row = f"{start}{version_of(toolchain)} | {' | '.join([ROWS[toolchain.name][1], *cells])} |"
        print(row, flush=True)
        page = re.sub(rf"(?m)^{re.escape(start)}\d.*$", row, PAGE.read_text(encoding="utf-8"))
        PAGE.write_text(page, encoding="utf-8")
        is_wrong |= any(text.endswith(("wrong", "cannot tell")) for text in cells)
        is_wrong |= any("Does not" in text or text.endswith("flagged") for text in cells[:2])
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
