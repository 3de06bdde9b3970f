"""Small models of transformers with seeded weights, and their files."""

import numpy as np
import torch
import transformers

import stillgraph

SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **{"vocab_size": 90, "num_key_value_heads": 2, "head_dim": 8, "d_kv": 8, "rotary_dim": 4, "num_experts_per_tok": 2},
    **{"num_mel_bins": 8, "max_source_positions": 10, "initializer_range": 0.4, "init_std": 0.4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"begin_suppress_tokens": None, "forced_eos_token_id": None},
}


def small(kind, **changes):
    usual = transformers.AutoConfig.for_model(kind)
    known = {key: value for key, value in SMALL.items() if key in usual.to_dict() or key in usual.attribute_map}
    window = {"sliding_window": 6} if getattr(usual, "sliding_window", None) else {}
    config = transformers.AutoConfig.for_model(kind, **known | window | changes)
    task = "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()
    if config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = 0
    return model


def prompts(model):
    generator = torch.Generator().manual_seed(0)
    if model.config.model_type == "whisper":
        return [scale * torch.randn(1, 8, 20, generator=generator) for scale in (0.3, 1, 0)]
    return [torch.randint(3, 90, (1, length), generator=generator) for length in (5, 1, 8, 9, 19)]


def exported(model, path, **options):
    capacity = {"context": 32} | ({} if model.config.is_encoder_decoder else {"tokens": (1, 8)})
    return stillgraph.export(model, (prompts(model)[0],), path, **{"generate": True, "capacity": capacity} | options)


def assert_same_tokens(model, loaded, **settings):
    for prompt in prompts(model):
        np.testing.assert_array_equal(loaded.generate(prompt.numpy(), **settings), model.generate(prompt, **settings))
