"""A detector behind HTTP. Requests that arrive together run as one batch.

stillgraph export torchvision:fcos_resnet50_fpn --weights DEFAULT --size 320x320 --dynamic-batch -o detector.onnx
python serve_detector.py detector.onnx 8000
curl --data-binary @photo.jpg http://127.0.0.1:8000
"""

import contextlib
import io
import json
import queue
import sys
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

import stillgraph

LARGEST_BATCH, WAIT_SECONDS, LARGEST_BODY = 8, 0.05, 1 << 25


def run_batches(detector, waiting):
    while True:
        batch = [waiting.get()]
        with contextlib.suppress(queue.Empty):
            while len(batch) < LARGEST_BATCH:
                batch.append(waiting.get(timeout=WAIT_SECONDS))
        try:
            answers = detector([pixels for pixels, _ in batch])
        except Exception as error:  # each request hears of it, and the server goes on
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), answer in zip(batch, answers, strict=True):
                future.set_result((answer, len(batch)))


def server_for(path, port):
    detector, waiting = stillgraph.load(path, on_inexact="return"), queue.SimpleQueue()
    threading.Thread(target=run_batches, args=(detector, waiting), daemon=True).start()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            try:
                length = int(self.headers["Content-Length"] or 0)
                photo = detector.fit(Image.open(io.BytesIO(self.rfile.read(min(max(length, 0), LARGEST_BODY)))))
            except (OSError, ValueError, stillgraph.StillgraphError):
                return self.send_error(400, "Send a photo of up to 32 MB as the body")
            waiting.put((photo.array[0], future := Future()))
            found, batch = future.result()
            answer = {
                "boxes": photo.boxes_to_photo(found["boxes"]),
                "scores": found["scores"],
                "labels": found["labels"],
            }
            answer = {name: values.tolist() for name, values in answer.items()} | {"exact": found.exact, "batch": batch}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    server_for(sys.argv[1], int(sys.argv[2])).serve_forever()
