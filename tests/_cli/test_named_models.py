"""Models by name, and samples that are text or sound. The models are small and made here, so nothing is downloaded."""

import json
import subprocess
import sys
import unicodedata
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from scipy.io import wavfile

import stillgraph
from stillgraph._sources import media
from stillgraph._sources.named import libraries

PHOTOS = Path(__file__).parents[2] / "examples" / "photos"
LINES = ["the cat", "un café", "the cat " * 4 + "sat"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_embedder():
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat sat un cafe".split()
    tokenizer = transformers.BertTokenizer(vocab={word: place for place, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=40, **SMALL)
    model = transformers.BertModel(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained("embedder")
    stored = json.loads((file := Path("embedder/config.json")).read_text())
    file.write_text(json.dumps(stored | {"architectures": ["BertForMaskedLM"]}))  # as all-mpnet-base-v2 has it
    steps = [{"type": f"models.{step}", "path": step} for step in ("Transformer", "Pooling", "Normalize")]
    Path("embedder/modules.json").write_text(json.dumps(steps))
    Path("embedder/Pooling").mkdir()
    Path("embedder/Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    Path("lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    return model, tokenizer


def test_text_gets_its_tokenizer_tiers_and_pooling(cli):
    model, tokenizer = save_embedder()
    done = cli("export hf:embedder --samples lines.txt -o e.onnx")
    assert done.out.startswith("PASS") and "no sample took" not in done.out and "tokens=32:40" in done.err
    tokens = tokenizer("sat " * 35, return_tensors="pt")
    want = torch.nn.functional.normalize(model(**tokens).last_hidden_state.mean(1)).detach().numpy()
    got = stillgraph.load("e.onnx")(**{name: x.numpy() for name, x in tokens.items()})["sentence_embedding"]
    assert got == pytest.approx(want, abs=1e-5)
    assert cli("verify hf:embedder e.onnx --samples lines.txt").status == 0
    assert "is not a .txt file" in cli("export hf:embedder --samples photos/a.png -o e.onnx").err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n \n"])
def test_text_as_editors_save_it(encoding, end, tmp_path):
    (file := tmp_path / "a.txt").write_bytes(unicodedata.normalize("NFD", end.join([*LINES, ""])).encode(encoding))
    assert [line for _, line in media.read_lines(file)] == LINES


@pytest.mark.parametrize(("stored", "message"), [("café".encode("cp1252"), "Save it as UTF-8"), (b"\n\n", "no text")])
def test_text_that_cannot_be_read(stored, message, tmp_path):
    (file := tmp_path / "a.txt").write_bytes(stored)
    with pytest.raises(stillgraph.StillgraphError, match=message):
        media.read_lines(file)


def tone(rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * 220 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "stored"),
    [
        (16000, tone(16000).astype(np.float32)),
        (44100, (np.stack([tone(44100)] * 2, 1) * 2**15).astype(np.int16)),
        (8000, (tone(8000) * 128 + 128).round().astype(np.uint8)),
        (48000, (tone(48000) * 2**31).astype(np.int32)),
    ],
)
def test_recordings_of_any_rate_and_depth(rate, stored, tmp_path):
    wavfile.write(tmp_path / "a.wav", rate, stored)
    assert media.read_recording(tmp_path / "a.wav", 16000)[50:-50] == pytest.approx(tone(16000)[50:-50], abs=0.01)


def test_audio_gets_its_extractor_and_a_varying_length(cli):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (20, 16)}
    config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=4, **convolutions, **SMALL)
    model, extractor = transformers.Wav2Vec2ForCTC(config).eval(), transformers.Wav2Vec2FeatureExtractor()
    for part in (model, extractor):
        part.save_pretrained("speech")
    wavfile.write("a.wav", 22050, tone(22050).astype(np.float32))
    assert cli("export hf:speech --samples a.wav -o s.onnx --capacity samples=9000").out.startswith("PASS")
    values = extractor(tone(16000, 0.4), sampling_rate=16000, return_tensors="pt").input_values
    assert stillgraph.load("s.onnx")(values.numpy())[0] == pytest.approx(
        model(values).logits.detach().numpy(), abs=1e-5
    )
    Path("a.wav").write_bytes(b"RIFF")
    assert "not a whole WAV file" in cli("export hf:speech --samples a.wav -o s.onnx").err


def test_code_from_a_repository_is_not_run_unasked(cli):
    Path("theirs").mkdir()
    Path("theirs/code.py").write_text("open('ran', 'w')")
    Path("theirs/config.json").write_text('{"model_type": "theirs", "auto_map": {"AutoModel": "code.Model"}}')
    done = cli("export hf:theirs --samples photos -o m.onnx")
    assert done.status == 2 and "trust_remote_code=true" in done.err and not Path("ran").exists()


def test_fit_prepares_a_photo_as_timm_does(cli):
    model = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(model.state_dict(), "tuned.pt")
    assert "--arg num_classes=3" in cli("export timm:test_resnet --weights tuned.pt --samples photos -o t.onnx").err
    assert cli("export timm:test_resnet --arg num_classes=3 --weights tuned.pt --samples photos -o t.onnx").status == 0
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    want, run = transform(Image.open(PHOTOS / "cat.jpg"))[None], stillgraph.load("t.onnx")
    assert np.abs(run.fit(PHOTOS / "cat.jpg").array - want.numpy()).mean() < 0.05
    assert run(want.numpy())["logits"] == pytest.approx(model(want).detach().numpy(), abs=1e-5)
    assert "Close names: " in cli("export timm:resnet19 --samples photos -o t.onnx").err


@pytest.mark.slow
def test_a_yolo_checkpoint_finds_what_predict_finds(cli):
    from stillgraph._sources.named.from_ultralytics import load, ultralytics

    assert Image.open.__module__ == "PIL.Image"
    yolo = ultralytics.YOLO("yolo11n.yaml")
    yolo.model.load_state_dict(load("yolo11n.yaml", pretrained=True).network.state_dict())
    yolo.save("best.pt")
    photo = Image.open(PHOTOS / "astronaut.jpg").resize((320, 320))
    photo.save("photo.png")
    assert cli("export ultralytics:best.pt --samples photo.png --size 320x320 -o y.onnx").out.startswith("PASS")
    (want,) = ultralytics.YOLO("best.pt").predict(photo, imgsz=320, verbose=False)
    run = stillgraph.load("y.onnx")
    boxes, scores, labels = run((fitted := run.fit("photo.png")).array)
    assert len(scores) and labels.tolist() == want.boxes.cls.tolist()
    assert fitted.boxes_to_photo(boxes) == pytest.approx(want.boxes.xyxy.numpy(), abs=0.01)


@pytest.mark.slow
def test_predict_exports_as_it_is_on_an_array(tmp_path):
    from stillgraph._sources.named.from_ultralytics import load, ultralytics

    yolo, options = ultralytics.YOLO("yolo11n.yaml"), {"imgsz": 320, "verbose": False}
    yolo.model.load_state_dict(load("yolo11n.yaml", pretrained=True).network.state_dict())
    photo = np.asarray(Image.open(PHOTOS / "astronaut.jpg").resize((400, 300)))
    frames = [photo.copy(), photo[::-1].copy(), np.zeros_like(photo)]
    wanted = [yolo.predict(frame, **options)[0].boxes.data.numpy() for frame in frames]
    assert len(wanted[0]) and not len(wanted[2])
    stillgraph.export(yolo.predict, (frames[0],), tmp_path / "y.onnx", kwargs=options)
    run = stillgraph.load(tmp_path / "y.onnx")
    for frame, want in zip(frames, wanted, strict=True):
        np.testing.assert_allclose(run(frame)[1], want, atol=0.01)


@pytest.mark.slow
def test_a_damaged_photo_makes_ultralytics_install_nothing(tmp_path):
    (tmp_path / "bad.jpg").write_text("no photo")
    command = [sys.executable, *"-m stillgraph export ultralytics:yolo11n.yaml --samples bad.jpg -o y.onnx".split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "bad.jpg is not a whole JPEG" in done.stderr and "heif" not in done.stdout


def test_a_package_adds_a_library(cli, monkeypatch):
    def load(name, pretrained, factor=1):
        return stillgraph.NamedModel(lambda x: x * factor, "text", lambda line: [torch.tensor([[len(line)]])], [name])

    entry = metadata.EntryPoint("acme", "acme_export:load", libraries.ENTRY_POINT_GROUP)
    monkeypatch.setitem(sys.modules, "acme_export", type(sys)("acme_export"))
    sys.modules["acme_export"].load, entry_points = load, metadata.entry_points
    monkeypatch.setattr(
        metadata,
        "entry_points",
        lambda **asked: [entry] if asked.get("group") == entry.group else entry_points(**asked),
    )
    Path("lines.txt").write_text("four")
    assert cli("export acme:length --arg factor=3 --samples lines.txt -o a.onnx").status == 0
    assert stillgraph.load("a.onnx")(length=np.int64([[2]]))[0].tolist() == [[6]]
