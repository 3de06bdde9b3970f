#!/bin/sh
# Export, inspect and verify from the command line. Writes to the current folder.
set -eu
model="$(dirname "$0")/blobs.py:BlobDetector"
photo="$(dirname "$0")/photos/astronaut.jpg"

stillgraph export "$model" -o blobs.onnx --input "$photo" --size 96x128
stillgraph inspect blobs.onnx
stillgraph verify "$model" blobs.onnx --samples "$photo" --html report.html
