"""Feeds a file of format 2 without stillgraph or torch: varying axes with their counts, noise, state and a batch."""

import json
import sys

import numpy as np
import onnxruntime

DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class Stream:
    def __init__(self, path):
        self.session, self.state = onnxruntime.InferenceSession(path), {}
        self.manifest = json.loads(self.session.get_modelmeta().custom_metadata_map["stillgraph"])

    def __call__(self, *arrays):
        """Gives the padded outputs by name. With a batch, each has the items along its first axis."""
        manifest, random = self.manifest, np.random.default_rng()
        items, feed = len(arrays[0]) if "batch" in manifest else 1, {}
        for value in self.session.get_inputs():
            shape = [items if isinstance(size, str) else size for size in value.shape]
            feed[value.name] = np.zeros(shape, DTYPES.get(value.type, value.type[7:-1]))
        for given, array in zip(manifest["inputs"], arrays, strict=True):
            feed[given["name"]][tuple(map(slice, array.shape))] = array
            for count, size in zip(given["counts"], array.shape, strict=True):
                if count:
                    feed[count][:] = size
        for noise in manifest.get("noise", ()):
            draw = random.standard_normal if noise["distribution"] == "normal" else random.random
            feed[noise["name"]][...] = draw(feed[noise["name"]].shape, np.float32)
        if "reset" in manifest:
            feed[manifest["reset"]][:] = not self.state
        names = [value.name for value in self.session.get_outputs()]
        raw = dict(zip(names, self.session.run(None, feed | self.state), strict=True))
        self.state = {pair["input"]: raw[pair["output"]] for pair in manifest.get("state", ())}
        if not raw[manifest["exact"]].all():
            raise ValueError(f"Not exact. It needed {raw[manifest['needed']]}")
        return raw


if __name__ == "__main__":
    stream = Stream(sys.argv[1])
    for path in sys.argv[2:]:  # one .npy file for each call
        print(stream(np.load(path))[stream.manifest["outputs"][0]["name"]].tolist())
