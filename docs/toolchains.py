"""Takes models through the toolchains, stores the results in toolchains.json, and writes their table in targets.md.

python docs/toolchains.py [TOOLCHAIN ...] [--model NAME]   # as `make toolchain-table`
python docs/toolchains.py --stored                         # measures nothing
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from conformance.toolchains import subject

import stillgraph
from stillgraph._runtime.placement import Placement
from stillgraph._runtime.toolchains.catalogue import TOOLCHAINS
from stillgraph._runtime.toolchains.process import Built

PAGE = Path(__file__).with_name("targets.md")
RESULTS = Path(__file__).with_suffix(".json")
MODELS = {
    "post_process": "Post-processor",
    "ssdlite320_mobilenet_v3_large": "SSDLite",
    "fasterrcnn_mobilenet_v3_large_320_fpn": "Faster R-CNN MobileNet 320",
}
ROWS = {  # the distribution, and what it runs on
    "qnn": ("onnxruntime-qnn", "Emulator of HTP v75"),
    "rknn": ("rknn-toolkit2", "Simulator of RK3588"),
    "tensorrt-rtx": ("tensorrt-rtx", "Not run"),
    "tract": ("tract", "CPU"),
    "openvino": ("openvino", "CPU"),
    "litert": ("ai-edge-litert", "CPU"),
    "iree": ("iree-base-compiler", "CPU"),
}
NOT_RUN = {("qnn", "fasterrcnn_mobilenet_v3_large_320_fpn"): "the emulator takes too long"}


def on_device(placement):
    return round(placement.share, 2) if placement and placement.fallen_back else None


def measured(toolchain, name, path):
    """`share` is None where the toolchain takes all of the graph."""
    model, samples = subject(name)
    stillgraph.export(model, samples[0], path, target=toolchain.name)
    try:
        if reason := NOT_RUN.get((toolchain.name, name)) or (None if toolchain.runs else "it takes a GPU"):
            share = on_device(Placement.of(Built(toolchain, path).partitions))
            return {"outcome": "not run", "share": share, "reason": reason}
        report = stillgraph.verify(model, path, samples, providers=[toolchain.name], derive=False)
    except stillgraph.StillgraphError as error:
        print(error, flush=True)
        return {"outcome": "does not build", "reason": last_words(str(error))}
    print(report, flush=True)
    share = on_device(report.providers[toolchain.name])
    if report.passed:
        return {
            "outcome": "right",
            "share": share,
            **({"agreement": round(report.agreement, 3)} if report.agreement else {}),
        }
    worst = next(sample for sample in report.samples if sample.status != "pass") if not report.agreement else None
    if worst and worst.problems[0].startswith("the file faults"):
        return {"outcome": "does not run", "reason": last_words(worst.problems[0])}
    if {sample.status for sample in report.samples} <= {"inexact", "pass"} and worst:
        limit = next(x for x in report.limits if worst.needed[x.site] > x.capacity)
        return {"outcome": "flagged", "share": share, "reason": f"{limit.message} ({limit.source})"}
    return {"outcome": {"fail": "wrong", "unknown": "cannot tell"}[report.verdict], "share": share}


def last_words(message):
    return message.rpartition("Error: ")[2][:160].replace("|", "/").rstrip(". ")


def cell(result):
    words = [result["outcome"]]
    if "share" in result:
        words.insert(0, "whole" if result["share"] is None else f"{result['share']:.0%} on the device")
    text = ", ".join(words) + (f" with an agreement of {result['agreement']:.3f}" if "agreement" in result else "")
    return text[0].upper() + text[1:] + (f": {result['reason']}" if "reason" in result else "")


def table(results):
    rows = [["Toolchain", "Runs on", *MODELS.values()], ["---"] * (2 + len(MODELS))]
    for name, (_, device) in ROWS.items():
        found = [results[name][model] for model in MODELS]
        versions = " and ".join(dict.fromkeys(result["version"] for result in found))
        rows.append([f"`{name}` {versions}", device, *map(cell, found)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    """With the table of the stored results."""
    text, written = PAGE.read_text(encoding="utf-8"), table(json.loads(RESULTS.read_text(encoding="utf-8")))
    before, _, after = re.split(r"(?s)(?<=<!-- generated: toolchains -->\n)(.*?)(?=<!-- end -->)", text)
    return before + written + after


def version_of(toolchain):
    code = f"from importlib.metadata import version; print(version({ROWS[toolchain.name][0]!r}))"
    return subprocess.run([toolchain.python, "-c", code], check=True, capture_output=True, text=True).stdout.strip()


def is_acceptable(model, outcome):
    """Not every toolchain is expected to run the two-stage detector, but none may be wrong on it."""
    may_decline = model.startswith("fasterrcnn") and outcome in ("flagged", "does not build", "does not run")
    return may_decline or outcome in ("right", "not run")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("toolchains", nargs="*")
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--stored", action="store_true")
    options, is_wrong = parser.parse_args(), False
    if unknown := set(options.toolchains) - ROWS.keys():
        parser.error(f"there is no toolchain {min(unknown)}; choose from {', '.join(ROWS)}")
    for name in () if options.stored else options.toolchains or ROWS:
        version = version_of(TOOLCHAINS[name])
        for model in [options.model] if options.model else MODELS:
            with tempfile.TemporaryDirectory() as folder:
                result = {"version": version, **measured(TOOLCHAINS[name], model, Path(folder, "model.onnx"))}
            print(f"{name}, {model}: {cell(result)}", flush=True)
            results = json.loads(RESULTS.read_text(encoding="utf-8"))
            results.setdefault(name, {})[model] = result
            RESULTS.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
            is_wrong |= not is_acceptable(model, result["outcome"])
    PAGE.write_text(page(), encoding="utf-8")
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
