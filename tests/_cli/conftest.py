import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from stillgraph._cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder that has `net.py` and a folder of photos."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text("from support.models import TinyDetector as Net\n")
    (tmp_path / "photos").mkdir()
    for seed, name in enumerate(("a.png", "b.PNG")):
        pixels = np.random.default_rng(seed).integers(256, size=(32, 32 + 4 * seed, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / name)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["stillgraph", *line.split(), *more])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    yield run
    for name in [name for name, module in sys.modules.items() if str(tmp_path) in str(vars(module).get("__file__"))]:
        del sys.modules[name]


@pytest.fixture
def exported(cli):
    assert cli("export net.py:Net -o net.onnx --input photos/a.png").status == 0
    return cli
