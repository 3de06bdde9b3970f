"""The process of one driver: `python worker.py DRIVER FILE`. It answers on its standard output, in lines of JSON."""

from __future__ import annotations

import json
import os
import runpy
import sys
from typing import Any, TextIO

import numpy as np


def _serve(driver: str, path: str, answers: TextIO) -> None:
    run, parts = runpy.run_path(driver)["build"](path)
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
            _serve(sys.argv[1], sys.argv[2], answers)
        except Exception as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), file=answers, flush=True)


if __name__ == "__main__":
    main()
