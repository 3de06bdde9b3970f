"""A one-layer Whisper's own greedy generate, 12 new tokens."""

import torch
from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration


class M(torch.nn.Module):
    def __init__(self):
        super().__init__()
        ids = {"pad_token_id": 40, "bos_token_id": 40, "eos_token_id": 40, "decoder_start_token_id": 41}
        self.net = WhisperForConditionalGeneration(
            WhisperConfig(
                vocab_size=60,
                num_mel_bins=8,
                d_model=16,
                encoder_layers=1,
                decoder_layers=1,
                encoder_attention_heads=2,
                decoder_attention_heads=2,
                encoder_ffn_dim=16,
                decoder_ffn_dim=16,
                max_source_positions=10,
                max_target_positions=32,
                begin_suppress_tokens=None,
                init_std=0.5,
                **ids,
            )
        )
        self.net.generation_config = GenerationConfig(no_timestamps_token_id=50, is_multilingual=False, **ids)

    def forward(self, features):
        return self.net.generate(features, max_new_tokens=12, do_sample=False)


def build():
    torch.manual_seed(0)
    return M().eval()


def samples():
    g = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 8, 20, generator=g),) for _ in range(3)]
