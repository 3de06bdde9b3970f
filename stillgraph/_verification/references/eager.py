"""The reference: the unpatched model, run on samples and on inputs derived from them."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array
from stillgraph._heap.heap import Heap
from stillgraph._heap.places import putting_back
from stillgraph._heap.watch import Watcher
from stillgraph._python.origins import call_model, line_of
from stillgraph._sources.cases import (
    FLOAT16_MARGINS,
    HALF_PRECISION,
    INTEGER_KERNELS,
    MARGINS,
    NEXT_LEVEL,
    NOISE_RUNS,
    OPEN_SIGNS,
    TIES,
    Case,
    Replay,
)
from stillgraph._sources.source import Source
from stillgraph._sources.trees import (
    Call,
    Leaf,
    as_tensor,
    has_entries,
    named_leaves,
    named_tensors,
    path_text,
    tensor_paths,
    to_array,
    unique_names,
)
from stillgraph._torch import draws
from stillgraph._torch.modules import in_eval_mode
from stillgraph._torch.precision import without_tf32
from stillgraph._verification.compare.conditioning import OTHER_ROUNDING
from stillgraph._verification.references.carrying import CarriedState
from stillgraph._verification.references.evidence import (
    Float16Rounding,
    LowerIndexFirst,
    NearDecisions,
    OtherRounding,
    OtherVectors,
    RoundingNoise,
)
from stillgraph._verification.references.numpy_decisions import NumPyDecisions

Model = Callable[..., Any]
_Result = tuple[list[tuple[str, Array]], list[tuple[str, ...]]]  # all outputs by name, and the paths of those returned

_NO_MODE = contextlib.nullcontext()
_MOST_REMEMBERED = 8 << 20  # bytes of one replay
_HALF_FACTOR = 100  # margins are for float32


def _watcher_for(model: Model, call: Call) -> Watcher:
    with in_eval_mode(model):
        return Watcher(Heap(call.roots(model), is_eager=True))


def _decisions_in(call: Call, watcher: Watcher) -> NumPyDecisions:
    decisions = NumPyDecisions(has_arrays=any(isinstance(leaf, np.ndarray) for leaf in call.leaves))
    watcher.on_new_code = decisions.on_new_code
    return decisions


@contextlib.contextmanager
def _for_inference(model: Model, watcher: Watcher) -> Iterator[None]:
    """Afterwards all that the model can reach is as it was."""
    with in_eval_mode(model), torch.no_grad(), without_tf32(), putting_back(watcher.heap):
        yield


def _generators(call: Call) -> list[bytes]:
    devices = dict.fromkeys([torch.device("cpu"), *(tensor.device for tensor in call.tensors)])
    return [draws.generator_state(device).numpy().tobytes() for device in devices]


def _run(model: Model, watcher: Watcher, call: Call, mode: Any = None, *, is_random: bool) -> _Result:
    if call.is_renewed:
        watcher.heap.restore_arguments()
    args, kwargs = call.with_tensors([tensor.detach().clone() for tensor in call.tensors])
    before = _argument_tensors(model, call, args, kwargs)
    with mode or _NO_MODE, draws.FixedDraws() if is_random else _NO_MODE, watcher.watching():
        result = contextvars.copy_context().run(call_model, model, args, kwargs)
    named, after = named_tensors(result), _argument_tensors(model, call, args, kwargs)
    written = [leaf for path in call.written if (leaf := after.get(path) or before.get(path))]
    named += [(f"{leaf.name}_written", as_tensor(leaf.value)) for leaf in written]
    return [(name, to_array(tensor)) for name, tensor in named], tensor_paths(result)


def _argument_tensors(model: Model, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Leaf]:
    leaves = named_leaves(call.argument_names(model), args, kwargs) if call.written else []
    return {path_text(leaf): leaf for leaf in leaves if has_entries(leaf.value)}


def eager_case(source: Source, name: str, call: Call, derived: bool = False, state: CarriedState | None = None) -> Case:
    """`state` learns what the call leaves for the next one. A model that draws is run again, on a file's draws."""
    before = _generators(call)
    case = _case(source, name, call, derived, state, is_random=False)
    return case if _generators(call) == before else _case(source, name, call, derived, state, is_random=True)


def _case(source: Source, name: str, call: Call, derived: bool, state: CarriedState | None, is_random: bool) -> Case:
    case = Case(name, [to_array(tensor) for tensor in call.tensors], source.input_names(call), derived)
    watcher, before = _watcher_for(source.model, call), _generators(call)
    run, decisions = functools.partial(_run, source.model, watcher, is_random=is_random), _decisions_in(call, watcher)
    try:
        with _for_inference(source.model, watcher):
            started = time.perf_counter()
            result = run(call)
            case.seconds, case.entered = time.perf_counter() - started, list(watcher.heap.entered.values())
            if state is not None and (is_random or _generators(call) == before):
                state.examine(watcher.heap, lambda call: _arrays(run(call)), call, _arrays(result))
    except UsageError:
        raise
    except Exception as error:
        return _having_raised(case, error)
    return _answered(case, result, functools.partial(_replays, source, call, is_random, (), decisions))


def seconds_in_eager(source: Source, call: Call) -> float:
    """A watched run comes first, and records all that the timed ones change."""
    watcher = _watcher_for(source.model, call)

    def timed() -> float:
        watcher.heap.restore()
        args, kwargs = call.with_tensors([tensor.detach().clone() for tensor in call.tensors])
        started = time.perf_counter()
        result = contextvars.copy_context().run(call_model, source.model, args, kwargs)
        for _, tensor in named_tensors(result)[:1]:
            tensor.cpu()  # waits for a GPU
        return time.perf_counter() - started

    with _for_inference(source.model, watcher):
        _run(source.model, watcher, call, is_random=False)
        return min(timed(), timed())


def _arrays(result: _Result) -> list[Array]:
    return [array for _, array in result[0]]


def _having_raised(case: Case, error: Exception) -> Case:
    case.raised, case.error = f"{first_line(error)}, at {line_of(error)}", error
    return case


def _answered(case: Case, result: _Result, replays: Any) -> Case:
    named, paths = result
    containers, case.places = [path[:-1] for path in paths], list(map("".join, paths))
    case.tables = [*map(containers.index, containers), *range(len(paths), len(named))]
    case.output_names, case.outputs = unique_names([name for name, _ in named]), [array for _, array in named]
    is_small = sum(array.nbytes for array in case.outputs) <= _MOST_REMEMBERED
    case.replays = _remembered(replays()) if is_small else replays
    case.float16_replays = functools.partial(replays, in_float16=True)
    case.probes = functools.partial(replays, probes_only=True)
    return case


def _remembered(replays: Iterator[Replay]) -> Callable[[], Iterator[Replay]]:
    """Each is made once, however many tolerances, tiers and providers ask for it."""

    def from_the_start() -> Iterator[Replay]:
        nonlocal replays
        replays, own = itertools.tee(replays)
        return own

    return from_the_start


def _replays(
    source: Source,
    call: Call,
    is_random: bool,
    earlier: Sequence[Call],
    decisions: NumPyDecisions,
    in_float16: bool = False,
    probes_only: bool = False,
) -> Iterator[Replay]:
    """Runs that raise, or in which no decision flipped, are no evidence. `earlier` are the calls of its stream."""
    watcher, may_decide = _watcher_for(source.model, call), True

    def outputs(call: Call, mode: Any) -> list[Array] | None:
        try:
            with _for_inference(source.model, watcher), decisions.seen_by(mode):
                for other in earlier:
                    _run(source.model, watcher, other, mode, is_random=is_random)
                return _arrays(_run(source.model, watcher, call, mode, is_random=is_random))
        except Exception:
            return None

    def near(seed: int, margin: float, has_halves: bool = False) -> Iterator[Replay]:
        if not source.is_torch:
            for result in source.results_near(call, margin, seed):
                flipped = ["a comparison, a rank or NMS", *[NEXT_LEVEL] * source.quantises]
                yield Replay(_arrays_of_file(result), margin, flipped)
            return
        nonlocal may_decide
        for sign in (1, -1):
            mode = NearDecisions(margin, seed, sign, has_halves)
            if may_decide and (arrays := outputs(call, mode)) is not None:
                may_decide = mode.has_decided
                yield from [Replay(arrays, margin, list(mode.flipped))] if mode.flipped else []

    def noisy(call: Call, mode: RoundingNoise, seed: int | None) -> list[Array] | None:
        if source.is_torch:
            return outputs(call, mode)
        try:
            result = source.result_rounded_otherwise(call, NOISE_RUNS if seed is None else seed)
        except RuntimeError:
            return None
        return _arrays_of_file(result)

    if in_float16:
        if (arrays := outputs(_changed(call, Float16Rounding.rounded), Float16Rounding())) is not None:
            yield Replay(arrays, FLOAT16_MARGINS[0], ["all values rounded to float16"])
        for seed, margin in enumerate(FLOAT16_MARGINS):
            yield from near(seed, margin)
        return
    for result in source.results_in_integer_kernels(call):
        yield Replay(_arrays_of_file(result), 0.0, [INTEGER_KERNELS])
    yield from near(0, MARGINS[-1 if probes_only else 0])  # these explain most differences, and then no more are made
    ties = LowerIndexFirst()
    if (arrays := outputs(call, ties)) is not None and ties.flipped:
        yield Replay(arrays, TIES, list(ties.flipped))
    vectors = OtherVectors()
    if ties.saw_factors and (arrays := outputs(call, vectors)) is not None and vectors.flipped:
        yield Replay(arrays, OPEN_SIGNS, list(vectors.flipped))
    is_half = ties.saw_half or any(tensor.dtype == torch.float16 for tensor in call.tensors)
    if is_half and (arrays := outputs(call, RoundingNoise(0, halves=True))) is not None:
        yield Replay(arrays, 0.0, [HALF_PRECISION])
    for result in source.results_with_other_halves(call):
        is_half = True
        yield Replay(_arrays_of_file(result), 0.0, [HALF_PRECISION])
    if probes_only:
        arrays = noisy(_changed(call, RoundingNoise(0).moved), OtherRounding(0), 0)
        yield from [] if arrays is None else [Replay(arrays, 0.0, [OTHER_ROUNDING])]
        return
    for seed, margin in enumerate(MARGINS[1:], 1):
        yield from near(seed, margin * (_HALF_FACTOR if is_half else 1), is_half)
    for seed in range(NOISE_RUNS):
        noise = RoundingNoise(seed)
        if (arrays := noisy(_changed(call, noise.moved), noise, seed)) is not None:
            yield Replay(arrays, 0.0)
    for rounding in (None, *range(NOISE_RUNS)):
        if (arrays := noisy(call, OtherRounding(rounding), rounding)) is not None:
            yield Replay(arrays, 0.0, [OTHER_ROUNDING])


def _arrays_of_file(result: Any) -> list[Array]:
    return [to_array(x) for _, x in named_tensors(result)]


def _uniform(x: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(seed)).to(x.device)


def _changed(call: Call, change: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    return call.replaced([change(x) if x.is_floating_point() and x.numel() else x for x in call.tensors])


def _noise(x: torch.Tensor) -> torch.Tensor:
    low, high = x.float().nan_to_num(0, 0, 0).aminmax()
    return (low + (high - low) * _uniform(x, 0)).to(x.dtype)


DERIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "blank": torch.zeros_like,
    "noise": _noise,
    "flipped": lambda x: x.flip(-1),
    "halved": lambda x: x * 0.5,
    "doubled": lambda x: x * 2,
}


def derived_calls(name: str, call: Call) -> Iterator[tuple[str, Call]]:
    if any(tensor.is_floating_point() for tensor in call.tensors):
        yield from ((f"{name}, {kind}", _changed(call, change)) for kind, change in DERIVATIONS.items())


def stream_cases(source: Source, calls: Sequence[tuple[str, Call, bool]]) -> list[Case]:
    """The calls one after another, from the state at export, up to the first that raises. The flag is `derived`."""
    before = _generators(calls[0][1])
    cases = _stream(source, calls, is_random=False)
    return cases if _generators(calls[0][1]) == before else _stream(source, calls, is_random=True)


def _stream(source: Source, calls: Sequence[tuple[str, Call, bool]], is_random: bool) -> list[Case]:
    watcher, cases = _watcher_for(source.model, calls[0][1]), list[Case]()
    decisions = _decisions_in(calls[0][1], watcher)
    with _for_inference(source.model, watcher):
        for name, call, derived in calls:
            earlier = [own for _, own, _ in calls[: len(cases)]]
            cases.append(Case(name, list(map(to_array, call.tensors)), source.input_names(call), derived, bool(cases)))
            try:
                result = _run(source.model, watcher, call, is_random=is_random)
            except UsageError:
                raise
            except Exception as error:
                return [*cases[:-1], _having_raised(cases[-1], error)]
            _answered(cases[-1], result, functools.partial(_replays, source, call, is_random, earlier, decisions))
    return cases
