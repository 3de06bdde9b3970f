"""Files through `load` beside their nearest peers, on one thread. Each figure has the most that it should be."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import numpy as np

import stillgraph

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {"ids": {1: "tokens"}, "mask": {1: "tokens"}}
TIERS = (16, 32, 64, 128)
Figures = dict[str, tuple[dict[str, Any], float]]


def _beside(ours: Callable[[], object], peer: Callable[[], object], seconds: float) -> dict[str, Any]:
    times = common.interleaved({"ours": ours, "peer": peer}, seconds / 6)
    return common.ratio(times["ours"], times["peer"])


def _sentence(length: int, seed: int = 0) -> tuple[Any, Any]:
    import torch

    ids = torch.randint(2000, 9000, (1, length), generator=torch.Generator().manual_seed(seed))
    ids[0, 0], ids[0, -1] = 101, 102
    return ids, torch.ones_like(ids)


def _embedder(dynamic: Path) -> Any:
    """Also writes torch's dynamic export of it."""
    import torch
    from transformers import AutoModel

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = AutoModel.from_pretrained(MINILM)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            weights = mask[..., None].float()
            total = (self.net(ids, attention_mask=mask).last_hidden_state * weights).sum(1)
            return torch.nn.functional.normalize(total / weights.sum(1).clamp(min=1), dim=1)

    model, (ids, mask) = Embedder().eval(), _sentence(12)
    mask[0, -1] = 0
    common.export_with_torch(model, (ids, mask), dynamic, dynamo=False, input_names=list(TOKENS), dynamic_axes=TOKENS)
    return model


def _on_a_sentence(static: Path, peer: Path, length: int, seconds: float) -> dict[str, Any]:
    run, arrays = stillgraph.load(static, threads=1), [x.numpy() for x in _sentence(length)]
    return _beside(lambda: run(*arrays), common.on_one_thread(peer, arrays), seconds)


def _run_all_tiers(path: Path, is_ours: bool) -> None:
    session = stillgraph.load(path, threads=1) if is_ours else common.plain_session(path)
    for ones in (np.ones((1, length), np.int64) for length in TIERS):
        session(ones, ones) if is_ours else session.run(None, dict.fromkeys(TOKENS, ones))


def embedder(seconds: float, folder: Path) -> Figures:
    static, dynamic = folder / "static.onnx", folder / "dynamic.onnx"
    stillgraph.export(_embedder(dynamic), _sentence(12), static, dynamic_axes=TOKENS, capacity={"tokens": TIERS})
    ours, peer = (common.in_new_process(_run_all_tiers, path, path == static)[1] for path in (static, dynamic))
    times = {f"{n} tokens, over the dynamic file": (_on_a_sentence(static, dynamic, n, seconds), 1.1) for n in TIERS}
    return times | {"Peak memory with all four tiers, over the dynamic file": ({"median": ours / peer}, 1.3)}


def int8_embedder(seconds: float, folder: Path) -> Figures:
    from onnxruntime.quantization import quantize_dynamic

    static, dynamic, peer = (folder / f"{name}.onnx" for name in ("static", "dynamic", "peer"))
    model, samples = _embedder(dynamic), [_sentence(128, seed) for seed in range(8)]
    quantize_dynamic(dynamic, peer)
    stillgraph.export(model, samples[0], static, samples=samples[1:], precision="int8")
    return {"128 tokens, over onnxruntime's own int8 file": (_on_a_sentence(static, peer, 128, seconds), 1.1)}


def any_photo(seconds: float, folder: Path) -> Figures:
    import zoo
    from skimage import data

    model, example = zoo.build("retinanet_resnet50_fpn"), ([zoo.photos()[0]],)
    photo = np.ascontiguousarray(np.tile(data.astronaut(), (1, 2, 1))[:480, :640])
    paths = [
        stillgraph.export(model, example, folder / f"{bool(x)}.onnx", any_photo=x).path for x in (None, (1080, 1920))
    ]
    fixed, whole = (stillgraph.load(path, threads=1) for path in paths)
    found = _beside(lambda: whole(photo), lambda: fixed(fixed.fit(photo).array), seconds)
    return {"RetinaNet up to 1080 by 1920, on 480 by 640, over the fixed file with `fit`": (found, 1.1)}


def ssdlite(seconds: float, folder: Path) -> Figures:
    import zoo

    model, photo = zoo.build("ssdlite320_mobilenet_v3_large"), zoo.photos()[0].contiguous()
    stillgraph.export(model, ([photo],), folder / "static.onnx")
    common.export_with_torch(model, ([photo],), folder / "dynamic.onnx", dynamo=False)
    runs = (common.on_one_thread(folder / f"{name}.onnx", [photo.numpy()]) for name in ("static", "dynamic"))
    return {"One photo, over the dynamic file": (_beside(*runs, seconds), 0.9)}


def failing_check(seconds: float, folder: Path) -> Figures:
    import zoo

    right, wrong = (zoo.build("ssdlite320_mobilenet_v3_large") for _ in range(2))
    wrong.nms_thresh, samples = 0.3, [([photo],) for photo in zoo.photos()]
    path = stillgraph.export(right, samples[0], folder / "static.onnx").path
    failing, passing = (common.timed(lambda x=x: stillgraph.verify(x, path, samples))[1] for x in (wrong, right))
    return {"`verify` of SSDLite on four photos, over one that passes": ({"median": failing / passing}, 2.0)}


def _export_chat(path: Path, precision: str) -> tuple[float, float | None]:
    """The seconds that it took, and the agreement."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    options = {"generate": True, "capacity": {"context": 256, "tokens": (1, 64)}, "precision": precision}
    result, seconds = common.timed(lambda: stillgraph.export(model, (prompt,), path, **options))
    return seconds, result.report.agreement


def _dynamic_chat(path: Path) -> Callable[[np.ndarray, int], None]:
    """Decodes with torch's export of one step, whose cache grows."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

        def forward(self, ids: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
            cache, old = DynamicCache(), past[0].shape[2]
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            places = torch.arange(ids.shape[1]) + old
            mask = torch.where(torch.arange(old + ids.shape[1]) <= places[:, None], 0.0, -1e30)[None, None]
            logits = self.net(ids, mask, places[None], cache, use_cache=True, logits_to_keep=1).logits
            return logits[:, -1], *(x for layer in cache.layers for x in (layer.keys, layer.values))

    axes = {"ids": {1: "new"}} | {f"past{n}": {2: "old"} for n in range(60)}
    example = (_sentence(3)[0], *(torch.randn(1, 3, 5, 64) for _ in range(60)))
    common.export_with_torch(Step().eval(), example, path, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    session = common.plain_session(path)

    def decode(ids: np.ndarray, count: int) -> None:
        past = [np.zeros((1, 3, 0, 64), np.float32)] * 60
        for _ in range(count):
            logits, *past = session.run(None, dict(zip(axes, (ids, *past), strict=True)))
            ids = logits.argmax(-1)[None]

    return decode


def chat(seconds: float, folder: Path) -> Figures:
    whole, small = folder / "float32.onnx", folder / "int4.onnx"
    (took, _), peak = common.in_new_process(_export_chat, whole, "float32")
    _, agreement = _export_chat(small, "int4")
    sizes = [sum(file.stat().st_size for file in folder.glob(f"{path.stem}.*")) for path in (whole, small)]
    peer, prompt = _dynamic_chat(folder / "dynamic.onnx"), _sentence(64)[0].numpy()
    ours, in_int4 = (stillgraph.load(path, threads=1) for path in (whole, small))

    def decoding(loaded: Any, count: int) -> Callable[[], object]:
        return lambda: loaded.generate(prompt, max_new_tokens=count, min_new_tokens=count)

    return {
        "The first token, over the dynamic file": (_beside(decoding(ours, 1), lambda: peer(prompt, 1), seconds), 1.1),
        "48 tokens, over the dynamic file": (_beside(decoding(ours, 48), lambda: peer(prompt, 48), seconds), 1.1),
        "48 tokens in int4, over float32": (_beside(decoding(in_int4, 48), decoding(ours, 48), seconds), 1.0),
        "The size in int4, over float32": ({"median": sizes[1] / sizes[0]}, 0.3),
        "The share of tokens that differ in int4": ({"median": 1 - agreement}, 0.3),
        "Minutes to export and verify": ({"median": took / 60}, 3.0),
        "The export's peak memory, over 3 times the weights and 1 GB": (
            {"median": peak * 2**20 / (3 * sizes[0] + 1e9)},
            1.0,
        ),
    }


def forest(seconds: float, folder: Path) -> Figures:
    from skl2onnx import to_onnx
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = make_classification(4000, 30, n_informative=20, n_classes=3, random_state=0)
    rows, original, static = rows.astype(np.float32), folder / "original.onnx", folder / "static.onnx"
    model = RandomForestClassifier(500, max_depth=8, random_state=0).fit(rows, labels)
    original.write_bytes(to_onnx(model, rows[:1], options={"zipmap": False}).SerializeToString())
    figures = {}
    for count in (1, 32, 1000):
        stillgraph.export(original, (rows[:count],), static)
        runs = (common.on_one_thread(path, [rows[-count:]]) for path in (static, original))
        figures[f"500 trees of depth 8 on a batch of {count:,}, over the original"] = (_beside(*runs, seconds), 3.0)
    return figures


SUBJECTS = {x.__name__: x for x in (embedder, int8_embedder, any_photo, ssdlite, failing_check, chat, forest)}


def measure(name: str, provider: str, seconds: float, folder: Path) -> Figures:
    return SUBJECTS[name](seconds, folder)
