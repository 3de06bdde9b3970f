"""Timing, and the exports that the benchmarks compare."""

import contextlib
import io
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

_GLANCE = 0.02  # seconds
_FEWEST_TURNS = 6  # with fewer, a median has no 95% interval


def _wait_until_idle() -> None:
    """A runtime's threads spin for a while after a run, and would take a core from the next one timed."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 4:
            return


def interleaved(runs: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, list[float]]:
    """Milliseconds of each run, in turns, so that a change in the machine's load hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    repeats = {}
    for name, run in runs.items():
        run()
        repeats[name] = min(max(int(0.1 / timed(run)[1]), 1), 9)
    names, deadline = list(runs), time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[names[0]]) < _FEWEST_TURNS:
        names.reverse()  # so that none always follows the same other
        for name in names:
            _wait_until_idle()
            times[name].append(1000 * statistics.median(timed(runs[name])[1] for _ in range(repeats[name])))
    return times


def ratio(times: list[float], base: list[float]) -> dict[str, Any]:
    """Of the ratios within each turn: the median, its 95% confidence interval, and the quartiles."""
    from scipy.stats import quantile_test

    ratios = [a / b for a, b in zip(times, base, strict=True)]
    low, high = quantile_test(ratios).confidence_interval(0.95)
    first, median, third = statistics.quantiles(ratios, n=4, method="inclusive")
    return {"median": median, "low": low, "high": high, "quartiles": [first, third], "turns": len(ratios)}


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def _with_peak(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    result, status = function(*args), Path("/proc/self/status")
    if status.exists():  # getrusage would count the parent's peak too
        return result, int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result, and the process's peak memory in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *args).result()


def runner(path: Path, provider: str, arrays: list[Any]) -> Callable[[], object]:
    from stillgraph._runtime.providers import Session

    session = Session(path, provider)
    feed = dict(zip(session.inputs, arrays, strict=True))
    return lambda: session.run(feed)


def plain_session(path: Path) -> Any:
    """onnxruntime's, with its own defaults, on one thread."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options)


def on_one_thread(path: Path, arrays: list[Any]) -> Callable[[], object]:
    session = plain_session(path)
    feed = {given.name: array for given, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feed)


@contextlib.contextmanager
def torch_on_one_thread() -> Iterator[None]:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def run_once(path: Path, provider: str, arrays: list[Any]) -> None:
    runner(path, provider, arrays)()


def export_with_torch(model: Any, args: tuple[Any, ...], path: Path, dynamo: bool, **options: Any) -> None:
    import torch

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, args, path, dynamo=dynamo, opset_version=18, external_data=False, **options)


def machine(provider: str) -> dict[str, Any]:
    from importlib.metadata import version

    import torch

    info = Path("/proc/cpuinfo")
    named = info.read_text().partition("model name")[2].partition("\n")[0].strip("\t :") if info.exists() else ""
    packages = {name: version(name) for name in ("torch", "torchvision", "onnx", "onnxruntime")}
    if provider != "cpu" and torch.cuda.is_available():
        packages["gpu"] = torch.cuda.get_device_name()
    return {"cpu": named or platform.processor(), "cores": os.cpu_count(), "provider": provider, **packages}
