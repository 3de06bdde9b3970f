"""Reads samples that are text or sound."""

from __future__ import annotations

import json
import math
import struct
import unicodedata
import warnings
from pathlib import Path

import numpy as np

from stillgraph._base.errors import UsageError, first_line
from stillgraph._base.manifest import Array


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not empty, with their numbers."""
    stored = path.read_bytes()
    try:
        text = unicodedata.normalize("NFC", stored.decode(json.detect_encoding(stored)))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8, and does not say which encoding it has. Save it as UTF-8.") from error
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise UsageError(f"{path} holds no text. Write one input a line.")
    return lines


def read_recording(path: Path, rate: int) -> Array:
    """A WAV file as one channel of float32 from -1 to 1, with `rate` samples a second."""
    from scipy import signal  # slow to import, and every export imports this file
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # of the chunks that editors add
            own_rate, stored = wavfile.read(path)
    except (ValueError, EOFError, UnboundLocalError, struct.error) as error:
        raise UsageError(f"{path} is not a whole WAV file of PCM or floats ({first_line(error)}).") from error
    if not stored.size or not own_rate:
        raise UsageError(f"{path} holds no sound.")
    half = 1 if stored.dtype.kind == "f" else 2 ** (8 * stored.itemsize - 1)
    mono = (stored.reshape(len(stored), -1) / half - (stored.dtype.kind == "u")).mean(1)
    common = math.gcd(rate, own_rate)
    return np.asarray(signal.resample_poly(mono, rate // common, own_rate // common), np.float32)
