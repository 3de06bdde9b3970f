"""`load(path).generate`, against the model's own."""

import copy
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from support.generating import assert_same_tokens, exported, prompts, small

import stillgraph
from stillgraph._base.generation import Decoding
from stillgraph._runtime.decoding import probabilities_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MODEL = small("llama")
PROMPT = prompts(MODEL)[0].numpy()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    exported(MODEL, path := tmp_path_factory.mktemp("generating") / "model.onnx")
    return path


@pytest.fixture(scope="module")
def loaded(file):
    return stillgraph.load(file)


def test_settings_give_the_tokens_of_generate(loaded):
    common = np.bincount(loaded.generate(PROMPT, max_new_tokens=12)[0, 5:]).argsort()[::-1][:3].tolist()
    first, second = loaded.generate(PROMPT, max_new_tokens=2)[0, 5:].tolist()
    for settings in (
        {},
        {"eos_token_id": second},
        {"eos_token_id": [first, second], "min_new_tokens": 4},
        {"eos_token_id": common, "min_length": 9},
        {"suppress_tokens": common},
        {"begin_suppress_tokens": [first]},
        {"forced_eos_token_id": 2, "forced_bos_token_id": 7},
        {"bad_words_ids": [[first, second], [common[0]]]},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(8, 90))},
        {"do_sample": True, "top_k": 1},
    ):
        assert_same_tokens(MODEL, loaded, max_new_tokens=12, **settings)
    assert_same_tokens(MODEL, loaded, max_length=23)
    np.testing.assert_array_equal(loaded.generate(PROMPT), MODEL.generate(torch.from_numpy(PROMPT)))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.7, 0, 1.0), (1.0, 5, 1.0), (1.3, 20, 0.8), (1.0, 0, 0.0)]
)
def test_sampling_has_the_distribution_of_transformers(temperature, top_k, top_p):
    scores = logits = 2 * torch.randn(1, 50)
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 50),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    got = probabilities_of(Decoding(temperature=temperature, top_k=top_k, top_p=top_p), logits[0].numpy())
    np.testing.assert_allclose(got, scores.softmax(1)[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "whisper"])
def test_lengths_count_as_in_generate(kind, path):
    model = small(kind)
    if kind == "llama":
        model.generation_config.update(max_new_tokens=6, min_new_tokens=2)
    exported(model, path, capacity={"context": 48})
    loaded, usual = stillgraph.load(path), model.generate(prompts(model)[0], max_new_tokens=4)[0, -1].item()
    for settings in (
        {"max_length": 24},
        {"max_length": 4},
        {"min_length": 12, "eos_token_id": usual, "max_length": 30},
    ):
        assert_same_tokens(model, loaded, **settings)
    assert_same_tokens(model, loaded, max_new_tokens=None)


def test_a_seed_repeats_the_samples(file):
    def sampled(seed):
        loaded = stillgraph.load(file, seed=seed)
        return [loaded.generate(PROMPT, do_sample=True, temperature=2, max_new_tokens=8).tolist() for _ in range(2)]

    first, second = sampled(1)
    assert [first, second] == sampled(1) != sampled(2) and first != second


def test_tokens_as_a_stream(loaded):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    whole = loaded.generate(input_ids=PROMPT, attention_mask=np.ones_like(PROMPT), streamer=(streamer := Streamer()))
    assert list(loaded.generate_tokens(PROMPT)) == whole[0, 5:].tolist()
    assert np.concatenate([x.ravel() for x in streamer[:-1]]).tolist() == whole[0].tolist() and streamer[-1] is None


def test_calls_from_several_threads(loaded):
    inputs = [x.numpy() for x in prompts(MODEL)] * 3
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: loaded.generate(x, max_new_tokens=9).tolist(), inputs))
    assert answers == [loaded.generate(x, max_new_tokens=9).tolist() for x in inputs]


def test_a_full_context(file, loaded):
    settings = {"min_new_tokens": 40}
    want = MODEL.generate(torch.from_numpy(PROMPT), max_new_tokens=27, suppress_tokens=[2])
    np.testing.assert_array_equal(loaded.generate(PROMPT, max_new_tokens=27, **settings), want)
    with pytest.raises(stillgraph.InexactError, match=r"capacity=\{'context': 33\}"):
        loaded.generate(PROMPT, max_new_tokens=28, **settings)
    with pytest.warns(RuntimeWarning, match="the context holds 32"):
        cut = stillgraph.load(file, on_inexact="warn").generate(PROMPT, max_new_tokens=28, **settings)
    np.testing.assert_array_equal(cut, want)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (PROMPT, {"num_beams": 4}, "num_beams=1, and cannot follow 4"),
        (PROMPT, {"min_p": 0.1}, "does not follow min_p"),
        (PROMPT, {"max_new_tokens": 0}, "above 0"),
        (PROMPT, {"max_new_tokens": "3"}, "not an integer"),
        (PROMPT, {"temperature": 0.5}, "Pass do_sample=True"),
        (PROMPT, {"max_length": 5}, "max_length is 5"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "above 0"),
        (PROMPT, {"attention_mask": [[0, 1, 1, 1, 1]]}, "without its padding"),
        ([[5, 0, 5]], {}, "takes for padding"),
        ([[5, 90]], {}, "index is out of range"),
        ([[5] * 32], {}, "'context': 33"),
        ([[5], [6]], {}, "one prompt"),
        ([[]], {}, "at least one token"),
        ("text", {}, "as integers"),
        (None, {}, "it got 0"),
    ],
)
def test_a_bad_call(loaded, prompt, settings, message):
    with pytest.raises(stillgraph.StillgraphError, match=message):
        loaded.generate(prompt, **settings)


def test_only_new_entries_leave_a_graph(file):
    step = onnx.load(file.with_suffix(".later1.onnx"), load_external_data=False).graph
    slots = [
        [x.type.tensor_type.shape.dim[2].dim_value for x in xs if "cache" in x.name] for xs in (step.input, step.output)
    ]
    assert slots == [[32] * 4, [1] * 4]
    copying = ("Concat", "Where", "Gather", "Expand")
    assert not [x for x in step.node if x.op_type in copying and any("cache" in name for name in x.input)]


def test_the_files_belong_together(file, loaded, tmp_path):
    with pytest.raises(stillgraph.StillgraphError, match="Call its generate"):
        loaded(PROMPT)
    with pytest.raises(stillgraph.StillgraphError, match="the file that it belongs to"):
        stillgraph.load(file.with_suffix(".later1.onnx"))
    shutil.copytree(file.parent, tmp_path, dirs_exist_ok=True)
    stillgraph.export(torch.nn.ReLU(), (torch.ones(2),), tmp_path / "model.onnx")
    assert os.listdir(tmp_path) == ["model.onnx"]
    with pytest.raises(stillgraph.StillgraphError, match="generate=True"):
        stillgraph.load(tmp_path / "model.onnx").generate(PROMPT)
    shutil.copytree(file.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.later2.onnx").unlink()
    with pytest.raises(stillgraph.StillgraphError, match=r"later2\.onnx is missing"):
        stillgraph.load(tmp_path / "model.onnx")


def test_verify_sees_other_weights_and_other_settings(file):
    assert stillgraph.verify(MODEL, file, prompts(MODEL)[1:3]).passed
    other = copy.deepcopy(MODEL)
    other.generation_config.eos_token_id = 3
    assert stillgraph.verify(other, file, [PROMPT]).summary == "eos_token_id is [2] in the file, and [3] in the model"
    other = copy.deepcopy(MODEL)
    other.model.layers[1].self_attn.k_proj.weight.data[0] *= 1.1
    assert stillgraph.verify(other, file, [PROMPT], derive=False, strict=True).verdict == "fail"


def test_without_torch_and_without_stillgraph(file, loaded):
    prompt = prompts(MODEL)[-1][0].tolist()
    want = loaded.generate([prompt], max_new_tokens=6)[0].tolist()
    code = f"""import sys, stillgraph
print(*stillgraph.load({str(file)!r}).generate([{prompt}], max_new_tokens=6)[0])
assert "torch" not in sys.modules and "transformers" not in sys.modules"""
    example = Path(__file__).parents[2] / "examples" / "generate_with_onnxruntime_alone.py"
    for arguments in (["-c", code], [example, file, "6", *map(str, prompt)]):
        assert list(map(int, subprocess.check_output([sys.executable, *arguments]).split())) == want
