"""Decodes text from a static file of DistilGPT2, one token a call. The file carries the cache of keys and values."""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stillgraph

NAME, NEW_TOKENS = "distilbert/distilgpt2", 20


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, None

    def forward(self, token):
        result = self.model(token, past_key_values=self.cache, use_cache=True)
        self.cache = result.past_key_values
        return result.logits[:, -1]


def decode(step, tokens):
    step.reset()
    for token in tokens[:-1]:
        step(np.array([[token]]))
    for _ in range(NEW_TOKENS):
        (logits,) = step(np.array([tokens[-1:]]))
        tokens = [*tokens, int(logits.argmax())]
    return tokens


if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    prompt = tokenizer(sys.argv[1] if len(sys.argv) > 1 else "The train to the coast leaves", return_tensors="pt")
    first, *others = prompt.input_ids.split(1, dim=1)
    print(stillgraph.export(Decoder(model), (first,), "decoder.onnx", samples=others, capacity=64))

    tokens = decode(stillgraph.load("decoder.onnx"), prompt.input_ids[0].tolist())
    print(tokenizer.decode(tokens))
    generated = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    print("The same tokens as generate:", tokens[: len(generated)] == generated)
