"""`S2SRNNGreedySearcher` over an `AttentionalRNNDecoder`"""

import torch
from conformance.pypi._weights import Calling
from speechbrain.decoders.seq2seq import S2SRNNGreedySearcher
from speechbrain.nnet.RNN import AttentionalRNNDecoder

PROJECT = "speechbrain"


def build():
    torch.manual_seed(0)
    embedding, head = torch.nn.Embedding(6, 8), torch.nn.Linear(16, 6)
    head.weight.data *= 8
    decoder = AttentionalRNNDecoder("gru", "content", 16, 8, 1, enc_dim=12, input_size=8)
    ends = {"bos_index": 0, "eos_index": 1, "min_decode_ratio": 0, "max_decode_ratio": 0.5}
    searcher = S2SRNNGreedySearcher(embedding, decoder, head, **ends)
    return Calling(lambda frames: searcher(frames, torch.ones(1))[1:], searcher).eval()


def samples():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(1, 16, 12, generator=generator) * spread,) for spread in (3, 3, 6, 0)]
