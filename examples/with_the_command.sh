#!/bin/sh
# Export, inspect and verify from the command line. Writes to the current folder.
set -eu
model="$(dirname "$0")/blobs.py:BlobDetector"
python -c "from skimage import data, io; io.imsave('astronaut.png', data.astronaut())"

stillgraph export "$model" -o blobs.onnx --input astronaut.png --size 96x128
stillgraph inspect blobs.onnx
stillgraph verify "$model" blobs.onnx --samples astronaut.png --html report.html
