"""The process of one driver: `python worker.py DRIVER TASK FILE CHIP`. It answers in lines of JSON.

Each of a driver's tasks gives a function that runs the model, or None, and its partitions. `save` writes to `saved/`.
"""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any, TextIO

import numpy as np


def _serve(answers: TextIO, driver: str, task: str, path: str, chip: str) -> None:
    run, parts = runpy.run_path(driver)[task](path, chip)
    print(json.dumps({"parts": parts}), file=answers, flush=True)
    for request in sys.stdin:
        names = json.loads(request)
        with np.load("inputs.npz") as stored:
            feed = {name: stored[f"arr_{place}"] for place, name in enumerate(names)}
        outputs: list[Any] = run(feed)
        np.savez("outputs.npz", *outputs)
        print("{}", file=answers, flush=True)


def main() -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # toolchains print, also from C
        try:
            _serve(answers, *sys.argv[1:])
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers, flush=True)


if __name__ == "__main__":
    main()
