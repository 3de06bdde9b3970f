import onnx
import onnxruntime as ort
import pytest
import torch
from support import judge
from support.generating import exported, prompts, small

import stillgraph
from stillgraph._base.manifest import Manifest
from stillgraph._onnx.files import metadata_of, read_model
from stillgraph._runtime.generating import Stream
from stillgraph._runtime.providers import UNTUNED, Session
from stillgraph._runtime.tiers import Tiers

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_blocks_run_in_the_kernel_for_four_bits(kind, path, tmp_path):
    sizes = {"llama": {"intermediate_size": 400}, "gpt2": {"n_inner": 400}, "t5": {"d_ff": 400}}[kind]
    model = small(kind, hidden_size=256, initializer_range=0.02, **sizes)
    result = exported(model, path, precision="int4", min_agreement=0.5)
    assert result.precision.agreement == result.report.agreement >= 0.5
    assert result.weights.stat().st_size < 0.2 * sum(x.nbytes for x in model.parameters())
    judge.assert_static(path)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    ort.InferenceSession(path, options)
    stored, fused = (
        [x.op_type for x in onnx.load(file, load_external_data=False).graph.node]
        for file in (path, options.optimized_model_filepath)
    )
    assert fused.count("MatMulNBits") == stored.count("DequantizeLinear") > 8

    manifest, prompt = Manifest.read(metadata_of(read_model(path)), path), prompts(model)[0].numpy()
    assert manifest.precision == result.precision
    shared = Stream(Tiers(path, manifest, "cpu", UNTUNED), manifest.generation, prompt).logits
    alone = Session(path).run({"input_ids": prompt})["logits"][0]
    torch.testing.assert_close(shared, alone)


def test_too_little_agreement_fails(path):
    with pytest.raises(stillgraph.StillgraphError, match=r"the least allowed is 0\.99"):
        exported(small("llama"), path, precision="int4", min_agreement=0.99)


def test_experts_that_would_stay_in_float32_are_refused(path):
    with pytest.raises(stillgraph.StillgraphError, match="would stay in float32"):
        exported(small("mixtral", intermediate_size=256), path, precision="int4", min_agreement=0)
