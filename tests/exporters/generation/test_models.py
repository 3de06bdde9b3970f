"""`generate=True` on many types of model. The reference is their own `generate`."""

import copy
import json

import onnx
import pytest
import torch
import transformers
from support import judge
from support.generating import assert_same_tokens, exported, prompts, small

import stillgraph

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = ["mistral", "t5"]
FURTHER = """
llama gpt2 qwen3 whisper mixtral qwen2_moe qwen3_moe olmoe gpt_oss granitemoe phimoe gemma gemma2 gemma3_text phi phi3
opt bloom falcon gpt_neox gptj stablelm starcoder2 cohere olmo2 gpt_bigcode lfm2 codegen xglm bart mbart marian mt5
umt5 pegasus m2m_100 switch_transformers
""".split()
IN_CI = "llama gpt2 whisper mixtral gpt_oss gemma2 bloom lfm2 bart".split()


def marked(kind):
    return pytest.param(kind, marks=[pytest.mark.slow, *([] if kind in IN_CI else [pytest.mark.exhaustive])])


@pytest.mark.parametrize("kind", [*QUICK, *map(marked, FURTHER)])
def test_the_tokens_of_generate(kind, path):
    model = small(kind)
    result = exported(model, path)
    assert result.report.passed
    for graph in (path, *result.later):
        judge.assert_static(graph)
    assert_same_tokens(model, stillgraph.load(path), max_new_tokens=12)


@pytest.mark.slow
def test_an_encoder_decoder_projects_its_source_once(path):
    model = small("bart", forced_eos_token_id=2)
    model.generation_config.forced_bos_token_id = 7
    (later,) = exported(model, path).later
    state = json.loads(onnx.load(later, load_external_data=False).metadata_props[0].value)["state"]
    assert [set(pair) for pair in state if "cross" in pair["input"]] == [{"input"}] * 4
    assert not any("encoder" in pair["input"] for pair in state)
    assert_same_tokens(model, stillgraph.load(path), max_new_tokens=6, begin_suppress_tokens=list(range(3, 60)))


@pytest.mark.slow
def test_bfloat16_is_widened_in_a_copy(path):
    model = small("llama").to(torch.bfloat16)
    assert "compared with the model in float32" in exported(model, path).warnings[0]
    assert model.dtype == torch.bfloat16
    assert_same_tokens(copy.deepcopy(model).float(), stillgraph.load(path), max_new_tokens=12)


@pytest.mark.slow
def test_a_tied_embedding_is_stored_once(path):
    model = small("llama", tie_word_embeddings=True, vocab_size=4000)
    weights = sum(x.nbytes for x in model.parameters())
    assert 0.9 * weights < exported(model, path).weights.stat().st_size < 1.1 * weights
    assert_same_tokens(model, stillgraph.load(path), max_new_tokens=12)


@pytest.mark.slow
def test_a_model_that_reads_its_prompt_whole_is_refused_in_pieces(path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = small("llama", max_position_embeddings=12, rope_parameters=rope)
    frequencies = model.model.rotary_emb.inv_freq.clone()
    with pytest.raises(stillgraph.StillgraphError, match=r"in pieces.*'tokens': 32"):
        exported(model, path)
    assert torch.equal(model.model.rotary_emb.inv_freq, frequencies)


class Doubling(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kwargs": {"num_beams": 2}}, "num_beams"),
        ({"kwargs": {"use_cache": False}}, "use_cache"),
        ({"kwargs": {"logits_processor": [Doubling()]}}, "uses Doubling"),
        ({"kwargs": {"max_time": 5.0}}, "uses max_time"),
        ({"kwargs": {"return_dict_in_generate": True}}, "not just its tokens"),
        ({"kwargs": {"attention_mask": torch.tensor([[0, 1, 1, 1, 1]])}}, "without its padding"),
        ({"kwargs": {"position_ids": torch.arange(5)[None]}}, "cannot take position_ids"),
        ({"kwargs": {"no_such": 1}}, "itself fails.*no_such"),
        ({"capacity": {"context": 5}}, "too many for a context of 5"),
        ({"capacity": {"context": (8, 16)}}, "only tokens may have several"),
        ({"capacity": 16}, "name each capacity"),
        ({"samples": [torch.ones(2, 3, dtype=torch.int64)]}, "one real prompt"),
        ({"dynamic_batch": True}, "Leave out dynamic_batch"),
        ({"precision": "int8"}, "float32 or int4"),
        ({"precision": "int4", "opset": 18}, "opset 21"),
        ({"precision": "int4", "generate": False}, "needs generate=True"),
    ],
)
def test_what_is_not_followed_is_refused(options, message, path):
    model, call = small("llama"), transformers.LogitsProcessorList.__call__
    with pytest.raises(stillgraph.StillgraphError, match=message):
        exported(model, path, **options)
    assert not list(path.parent.iterdir())
    assert transformers.LogitsProcessorList.__call__ is call and not model._forward_pre_hooks


def test_a_context_beyond_the_models_positions(path):
    with pytest.raises(stillgraph.StillgraphError, match="fewer tokens than the context"):
        exported(small("gpt2", n_positions=16), path)


def test_a_model_without_generate(path):
    with pytest.raises(stillgraph.StillgraphError, match="AutoModelForCausalLM"):
        stillgraph.export(torch.nn.Linear(2, 2), (prompts(small("llama"))[0],), path, generate=True)


@pytest.mark.slow
def test_state_outside_the_cache_is_refused(path):
    def remembering(module, args, result):
        module.total = module.total + result.mean()
        return result + 0.001 * module.total

    model = small("llama")
    model.model.norm.total = torch.zeros(())
    model.model.norm.register_forward_hook(remembering)
    with pytest.raises(stillgraph.StillgraphError, match=r"keeps self\.model\.norm\.total in itself"):
        exported(model, path, capacity={"context": 16, "tokens": 16})
    assert model.model.norm.total.item() == 0
