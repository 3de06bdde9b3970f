"""Greedy decoding from the graphs of a language model, with only NumPy and onnxruntime.

python generate_with_onnxruntime_alone.py model.onnx 20 464 4512 284
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort


class Graph:
    def __init__(self, path):
        self.session = ort.InferenceSession(path)
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["stillgraph"])
        self.shapes = {value.name: value.shape for value in self.session.get_inputs()}
        self.width = self.shapes["input_ids"][1]

    def __call__(self, tokens, state):
        """Gives the next token's logits, and brings `state` up to date."""
        feed = {"input_ids": np.array([tokens], np.int64), "tokens": np.array([len(tokens)], np.int64), **state}
        feed = {name: padded(feed[name], shape) for name, shape in self.shapes.items()}
        names = [value.name for value in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(names, feed), strict=True))
        assert outputs["exact"], "the context is full, or a value is not finite"
        for pair in self.manifest["state"]:
            if "axis" in pair:  # only the new entries have left the graph
                start, cache = feed[pair["count"]].item(), feed[pair["input"]]
                new = outputs[pair["output"]].swapaxes(0, pair["axis"])[: len(tokens)]
                cache.swapaxes(0, pair["axis"])[start : start + len(tokens)] = new
                state[pair["input"]] = cache
            else:
                state[pair["input"]] = outputs[pair["output"]] if "output" in pair else feed[pair["input"]]
        return outputs["logits"][0]


def padded(array, shape):
    widths = [(0, room - size) for size, room in zip(array.shape, shape, strict=True)]
    return array if list(array.shape) == shape else np.pad(array, widths)


path, new_tokens, tokens = Path(sys.argv[1]), int(sys.argv[2]), [int(token) for token in sys.argv[3:]]
first, state = Graph(path), {}
later = [Graph(path.with_name(graph["file"])) for graph in first.manifest["later_graphs"]]

logits = first(tokens[: first.width], state)
for start in range(first.width, len(tokens), later[-1].width):
    piece = tokens[start : start + later[-1].width]
    logits = next(graph for graph in later if graph.width >= len(piece))(piece, state)
for left in reversed(range(new_tokens)):
    tokens.append(int(logits.argmax()))
    if not left or tokens[-1] in first.manifest["generation"]["decoding"]["eos_token_id"]:
        break
    logits = later[0](tokens[-1:], state)
print(*tokens)
