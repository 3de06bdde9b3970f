"""Reads an exported file without stillgraph or torch: check `exact`, and trim by the counts."""

import json
import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1] if len(sys.argv) > 1 else "blobs.onnx")
manifest = json.loads(session.get_modelmeta().custom_metadata_map["stillgraph"])
feed = {value.name: np.random.default_rng(0).random(value.shape, np.float32) + 0.2 for value in session.get_inputs()}
raw = dict(zip([value.name for value in session.get_outputs()], session.run(None, feed), strict=True))

if not raw[manifest["exact"]]:
    demands = zip(manifest["limits"], raw[manifest["needed"]], strict=True)
    sys.exit(f"Not exact. Exceeded: {[limit['site'] for limit, needed in demands if needed > limit['capacity']]}")

for output in manifest["outputs"]:
    real = tuple(slice(None if count is None else raw[count].item()) for count in output["counts"])
    print(output["name"], raw[output["name"]][real].shape)
