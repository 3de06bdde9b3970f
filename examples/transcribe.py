"""Transcribes a WAV file of up to 30 seconds, at 16 kHz, from the static graphs of whisper-tiny."""

import sys
import time
from pathlib import Path

from scipy.io import wavfile
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import stillgraph

NAME, SETTINGS = "openai/whisper-tiny", {"language": "en", "task": "transcribe"}


def timed(call):
    call()
    started = time.perf_counter()
    return call(), time.perf_counter() - started


processor, model = AutoProcessor.from_pretrained(NAME), AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
rate, samples = wavfile.read(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("speech.wav"))
features = processor(samples / 32768, sampling_rate=rate, return_tensors="pt").input_features
print(stillgraph.export(model, (features,), "whisper.onnx", SETTINGS, generate=True, capacity={"context": 128}))

whisper = stillgraph.load("whisper.onnx")
tokens, seconds = timed(lambda: whisper.generate(features.numpy()))
in_eager, eager_seconds = timed(lambda: model.generate(features, **SETTINGS))
print(processor.decode(tokens[0]))
print("The same tokens as generate:", tokens.tolist() == in_eager.tolist())
print(f"In {seconds / eager_seconds:.2f} of its time")
