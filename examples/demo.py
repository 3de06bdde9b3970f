"""Exports SSD300 on a real photo, verifies it on three more, and prints its MACs."""

import subprocess
import sys

import zoo

import stillgraph

path = sys.argv[1] if len(sys.argv) > 1 else "ssd300.onnx"
print("SSD300 with seeded weights, so that nothing is downloaded. Its boxes mean nothing; its graph is the real one.\n")
first, *others = [([photo],) for photo in zoo.photos()]
print(stillgraph.export(zoo.build("ssd300_vgg16"), first, path, samples=others), end="\n\n")

inspect = [sys.executable, "-m", "stillgraph", "inspect", path]
lines = subprocess.run(inspect, check=True, capture_output=True, text=True).stdout.splitlines()
print(*(line for line in lines if line.startswith(("Static", "Parameters", "MACs"))), sep="\n")
