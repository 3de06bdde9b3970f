"""Runs the benchmarks, and writes results.json, results.md and results.png."""

import argparse
import functools
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import common

_WITH_HEADS = ("mask", "keypoint")  # they run a network on each detection


def _spread(ratio: dict[str, Any]) -> str:
    return f"{ratio['median']:.2f}" + (f" ({ratio['low']:.2f} to {ratio['high']:.2f})" if "low" in ratio else "")


def _conversion(found: dict[str, Any]) -> str:
    if "error" in found:
        return "fails"
    return " / ".join(f"{x:.2f}" for x in (found["ratio"]["median"], found["size"], found["agreement"]))


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if rows else ""


def tables(results: dict[str, Any]) -> str:
    base, detectors = "dynamo=False", results["detectors"]
    latency = [
        [name, f"{found[base]['ms']:.0f}", _spread(found["ours"]["ratio"])]
        + [
            f"{found[k]['ratio']['median']:.2f}" if "ratio" in found.get(k, ()) else "fails"
            for k in ("simplified", "eager", "network")
        ]
        for name, found in detectors.items()
    ]
    figures = {"nodes": 0, "file_mb": 0, "peak_mb": 0, "load_s": 1}
    costs = [
        [
            name,
            *(" / ".join(f"{found[k][key]:.{digits}f}" for k in ("ours", base)) for key, digits in figures.items()),
            " / ".join(f"{found[k]['export_s']:.0f}" for k in ("ours", "network")),
        ]
        for name, found in detectors.items()
    ]
    slots = [
        [name, case, *map(_spread, ratios.values())]
        for name, found in results["slots"].items()
        for case, ratios in found.items()
    ]
    batches = [[name, *map(_spread, found.values())] for name, found in results["batch"].items()]
    nms = [
        [f"{count}{kind}", *(f"{side['ms']:.2f}" for side in found.values()), _spread(found["ours"]["ratio"])]
        for part, kind in (("nms", ""), ("nms_clustered", ", clustered"))
        for count, found in results[part].items()
    ]
    scaling = [[name, *(f"{factor:.1f}" for factor in found.values())] for name, found in results["scaling"].items()]
    loops = [[name, *(f"{factor:.1f}" for factor in found.values())] for name, found in results["loops"].items()]
    precisions = [
        [name, *(_conversion(x) for kind, x in found.items() if kind != "float32")]
        for name, found in results["precision"].items()
    ]
    in_int8 = [found["int8"]["ratio"]["median"] for name, found in results["precision"].items() if name != "detr"]
    boxes = [found["ours"]["ratio"]["median"] for name, found in detectors.items() if not name.startswith(_WITH_HEADS)]
    made = {name: found for name, found in detectors.items() if "from the file" in found}
    from_files = [
        [
            name,
            _spread(found["from the file"]["ratio"]),
            f"{found['from the file']['export_s']:.0f}",
            *(found.get(kind, {}).get("dynamic_nodes", "fails") for kind in (base, "simplified", "from the file")),
        ]
        for name, found in made.items()
    ]
    ratios = [found["from the file"]["ratio"]["median"] for found in made.values()]
    subjects = [
        [f"`{name}`", what, _spread(ratio), most]
        for name, found in results["costs"].items()
        for what, (ratio, most) in found.items()
    ]
    architectures = [
        [
            name,
            x["sizes"],
            f"{x['peer']}, {x['peer_ms']:.0f} ms",
            _spread(x["ratio"]),
            x["nodes"],
            f"{x['export_s']:.0f}",
        ]
        for name, x in results["architectures"].items()
    ]
    parts = [
        _table(["Subject", "Figure", "Ours", "Goal"], subjects),
        _table(["Model", "Capacities", "Peer", "Ours", "Nodes", "Export, s"], architectures),
        _table(["Model", f"{base}, ms", "Ours", "Simplified", "Eager", "Network"], latency),
        f"Geometric mean over {len(boxes)} box detectors: {statistics.geometric_mean(boxes):.2f}" if boxes else "",
        _table(["Model", "Static, from the file", "Export, s", "Dynamic nodes", "Simplified", "Ours"], from_files),
        f"Geometric mean over {len(ratios)} files: {statistics.geometric_mean(ratios):.2f}" if ratios else "",
        _table(["Model", "Nodes", "File, MB", "Peak memory, MB", "Load, s", "Export, s"], costs),
        _table(["Model", "Input", "100 slots", "Tiers of 10 and 100"], slots),
        _table(["Model", "Batch of 1", "Batch of 8"], batches),
        _table(["Boxes", "Ours", "Ours, first 100", "onnxruntime", "torchvision", "Ours / onnxruntime"], nms),
        _table(["Ten times the", "Export time", "Export memory", "Run memory", "Latency"], scaling),
        _table(["Ten times the", "Export time", "Nodes", "Export memory"], loops),
        _table(
            ["Time / size / agreement", "float16", "int8", "onnxruntime's float16", "onnxruntime's int8"], precisions
        ),
        f"Geometric mean of int8 over {len(in_int8)} detectors: {statistics.geometric_mean(in_int8):.2f}"
        if in_int8
        else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for kind, marker in (("ours", "o"), ("eager", "s"), ("network", "|")):
        ratios = [found[kind]["ratio"] for found in results["detectors"].values()]
        spread = [[abs(ratio[side] - ratio["median"]) for ratio in ratios] for side in ("low", "high")]
        left.errorbar(
            [ratio["median"] for ratio in ratios], list(results["detectors"]), xerr=spread, fmt=marker, label=kind
        )
    left.axvline(1, color="grey", linewidth=1)
    left.set(xlabel="latency, as a multiple of the dynamo=False export's", xlim=0)
    left.legend()
    for kind in ("ours", "ours, first 100", "onnxruntime", "torchvision"):
        right.plot(
            list(map(int, results["nms"])), [found[kind]["ms"] for found in results["nms"].values()], "o-", label=kind
        )
    scale = "log" if results["nms"] else "linear"  # an empty plot has no logarithm
    right.set(xlabel="boxes", ylabel="NMS, ms", xscale=scale, yscale=scale)
    right.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words",
        nargs="*",
        help="run only the parts whose name has one: a model, costs, architectures, slots, batch, nms, scaling, "
        "loops, precision",
    )
    parser.add_argument("--provider", default="cpu")
    parser.add_argument("--seconds", type=float, default=60, help="of timing for each detector; other parts take less")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)

    import architectures
    import costs
    import detectors
    import loops
    import nms
    import precision
    import scaling
    import serving
    import zoo

    from stillgraph._runtime.providers import resolve

    options.provider = resolve(options.provider)
    jobs = [("detectors", name, detectors.measure) for name in zoo.DETECTORS]
    jobs += [("costs", name, costs.measure) for name in costs.SUBJECTS]
    jobs += [("architectures", name, architectures.measure) for name in architectures.MODELS]
    jobs += [("slots", name, detectors.measure_slots) for name in zoo.DETECTORS if name.startswith(_WITH_HEADS)]
    jobs += [("batch", name, serving.measure) for name in serving.MODELS]
    jobs += [("nms", count, nms.measure) for count in nms.COUNTS]
    jobs += [("nms_clustered", count, functools.partial(nms.measure, are_clustered=True)) for count in nms.COUNTS[1:-1]]
    jobs += [("scaling", None, lambda _, *rest: scaling.measure(*rest))]
    jobs += [("loops", None, lambda *given: loops.measure(given[-1]))]
    jobs += [("precision", name, precision.measure) for name in precision.MODELS]
    results: dict[str, Any] = {"machine": common.machine(options.provider), **{part: {} for part, *_ in jobs}}
    for part, name, measure in jobs:
        if not options.words or any(word in f"{part} {name}" for word in options.words):
            print(part, name or "", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                found = measure(name, options.provider, options.seconds, Path(folder))
            results[part] |= found if name is None else {name: found}
            (options.output / "results.json").write_text(json.dumps(results, indent=1))
    (options.output / "results.md").write_text(tables(results))
    plot(results, options.output / "results.png")
    print(tables(results))


if __name__ == "__main__":
    main()
