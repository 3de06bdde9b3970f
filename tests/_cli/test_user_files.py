"""Photos and checkpoints, as people have them."""

import argparse
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tifffile
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from support.models import TinyDetector
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor

import stillgraph
from stillgraph._cli.models import build_model
from stillgraph._runtime.images import read_photo
from stillgraph._sources.checkpoints import load_checkpoint


def picture(mode="RGB"):
    """Dark on the left, light on the right."""
    return (
        Image.fromarray(np.repeat(np.uint8([[51, 204]]), 16, 1).repeat(16, 0))
        .convert("RGB")
        .convert(mode, palette=Image.Palette.ADAPTIVE)
    )


def rotated(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(file, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.JPG", lambda file: picture().save(file)),
        ("a.webp", lambda file: picture().save(file, lossless=True)),
        ("grey.png", lambda file: picture("L").save(file)),
        ("palette.png", lambda file: picture("P").save(file)),
        ("alpha.png", lambda file: picture("RGBA").save(file)),
        ("cmyk.jpeg", lambda file: picture("CMYK").save(file)),
        (
            "deep.png",
            lambda file: Image.fromarray(np.asarray(picture("L")).astype(np.uint16) * 257).save(file),
        ),
        ("turned.jpg", rotated),
        ("really_png.jpg", lambda file: picture().save(file, "PNG")),
    ],
)
def test_photos(name, save, tmp_path):
    save(tmp_path / name)
    pixels = read_photo(tmp_path / name)
    assert (pixels.shape, pixels.dtype) == ((16, 32, 3), np.float32)
    np.testing.assert_allclose(pixels[8, [2, 29]], [[0.2] * 3, [0.8] * 3], atol=0.01)


def test_clear_pixels_are_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 99, 9, 0)).save(tmp_path / "clear.png")
    assert (read_photo(tmp_path / "clear.png") == 1).all()


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, file: torch.save({"model": state, "epoch": 3, "optimizer": {"lr": 0.1}}, file),
        lambda state, file: torch.save({"model": state, "args": argparse.Namespace(lr=0.1)}, file),
        lambda state, file: torch.save(prefixed(state, "module."), file),
        lambda state, file: torch.save(prefixed(state, "module._orig_mod."), file),
        lambda state, file: torch.save({"state_dict": prefixed(state, "net.") | {"loss.weight": torch.ones(3)}}, file),
    ],
)
def test_checkpoints(save, tmp_path):
    state = {key: value + 1 for key, value in TinyDetector().state_dict().items()}
    save(state, tmp_path / "weights.bin")
    load_checkpoint(model := TinyDetector(), tmp_path / "weights.bin")
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (
            {"head.weight": torch.ones(7, 3, 4, 4), "tail.bias": torch.ones(1)},
            "1 missing: head.bias\n  1 unexpected: tail.bias",
        ),
        ({"model": TinyDetector().state_dict(), "args": argparse.ArgumentError(None, "")}, "could run code"),
        ({"epoch": 3}, "the keys epoch"),
    ],
)
def test_checkpoints_that_do_not_fit(stored, message, tmp_path):
    torch.save(stored, tmp_path / "weights.pt")
    with pytest.raises(stillgraph.StillgraphError, match=message):
        load_checkpoint(TinyDetector(), tmp_path / "weights.pt")


class Tempered(torch.nn.Linear):
    temperature = 1

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]


def tempered(temperature):
    model = Tempered(2, 2)
    model.temperature = temperature
    return model


def as_in_old_pyramids(state):
    return {key.replace(".0.weight", ".weight").replace(".0.bias", ".bias"): value for key, value in state.items()}


def as_in_old_weight_norm(state):
    return {
        "bias": state["bias"],
        **{f"weight_{x}": state[f"parametrizations.weight.original{i}"] for i, x in enumerate("gv")},
    }


@pytest.mark.parametrize(
    ("make", "stored"),
    [
        (torchvision.models.mnasnet0_5, lambda model: model.state_dict()),
        (torchvision.models.mnasnet0_5, lambda model: dict(model.state_dict())),
        (torchvision.models.mnasnet0_5, lambda model: {"model": torch.nn.DataParallel(model).state_dict()}),
        (lambda: torchvision.ops.FeaturePyramidNetwork([2], 2), lambda model: as_in_old_pyramids(model.state_dict())),
        (
            lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)),
            lambda model: as_in_old_weight_norm(model.state_dict()),
        ),
        (lambda: torch.nn.Sequential(tempered(torch.rand(()).item())), lambda model: model.state_dict()),
    ],
)
def test_checkpoints_that_the_model_itself_migrates(make, stored, tmp_path):
    torch.save(stored(trained := make()), tmp_path / "weights.pt")
    load_checkpoint(model := make(), tmp_path / "weights.pt")
    torch.testing.assert_close(dict(model.state_dict()), dict(trained.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "save"), [("cut.pt", torch.save), ("cut.safetensors", save_file)])
def test_truncated_checkpoints(name, save, tmp_path):
    save(TinyDetector().state_dict(), file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(stillgraph.StillgraphError, match="is not a whole"):
        load_checkpoint(TinyDetector(), file)


@pytest.mark.slow
def test_a_fine_tuned_faster_rcnn_needs_like(cli):
    """As in torchvision's tutorial: the pretrained model, with a new head for 3 classes."""
    name, sizes = "fasterrcnn_resnet50_fpn", {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 20}
    with mock.patch("torch.hub.load_state_dict_from_url", side_effect=AssertionError("a download")):
        with (
            mock.patch("torchvision.models.WeightsEnum.get_state_dict"),
            mock.patch("torch.nn.Module.load_state_dict"),
        ):
            trained = torchvision.models.get_model(name, weights="DEFAULT", **sizes).eval()
        trained.roi_heads.box_predictor = FastRCNNPredictor(1024, 3)
        for module in trained.modules():
            if hasattr(module, "running_var"):
                module.running_var.fill_(1e-5)  # so small that another eps would change everything
                module.weight.fill_(2e-3)
        torch.save(trained.state_dict(), "tuned.pt")

        arguments = [f"{key}={value}" for key, value in sizes.items()]
        with pytest.raises(stillgraph.StillgraphError, match="--like DEFAULT"):
            build_model(f"torchvision:{name}", [*arguments, "num_classes=3"], "tuned.pt", None)
        with pytest.raises(stillgraph.StillgraphError, match=r"cls_score.weight \[3, 1024\](?s:.*)--arg num_classes=3"):
            build_model(f"torchvision:{name}", arguments, "tuned.pt", "DEFAULT")
        options = " ".join(f"--arg {argument}" for argument in [*arguments, "num_classes=3"])
        options += " --weights tuned.pt --like DEFAULT"
        assert cli(f"export torchvision:{name} -o tuned.onnx --input photos/a.png {options}").status == 0
    assert stillgraph.verify(trained, "tuned.onnx", Path("photos/a.png"), derive=False).passed


def moved(by):
    return {key: value + by for key, value in TinyDetector().state_dict().items()}


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (prefixed(moved(1), "teacher.") | prefixed(moved(2), "student."), ("teacher", "student")),
        ({"teacher": moved(1), "student": moved(2)}, ("teacher", "student")),
        ({"state_dict": prefixed(moved(1), "online.") | prefixed(moved(2), "target.net.")}, ("online", "target")),
        ({"model": moved(1), "state_dict": moved(2)}, ("model", "state_dict")),
    ],
)
def test_two_models_in_a_checkpoint_need_a_choice(stored, names, tmp_path):
    torch.save(stored, file := tmp_path / "both.pt")
    with pytest.raises(stillgraph.StillgraphError, match="--weights-key") as caught:
        load_checkpoint(TinyDetector(), file)
    for number, name in enumerate(names, 1):
        assert name in str(caught.value)
        load_checkpoint(model := TinyDetector(), file, key=name)
        torch.testing.assert_close(dict(model.state_dict()), moved(number))
    with pytest.raises(stillgraph.StillgraphError, match="no such model under 'third'"):
        load_checkpoint(TinyDetector(), file, key="third")


@pytest.mark.parametrize(
    "stored",
    [
        {"ema": moved(2), "model": moved(1)},
        moved(1) | prefixed(moved(2), "ema."),
        prefixed(moved(2), "ema.") | prefixed(moved(1), "model."),
    ],
)
def test_the_usual_place_wins_and_the_other_is_mentioned(stored, tmp_path):
    torch.save(stored, tmp_path / "both.pt")
    model = TinyDetector()
    assert "also holds 'ema'" in load_checkpoint(model, tmp_path / "both.pt")
    torch.testing.assert_close(dict(model.state_dict()), moved(1))


@pytest.mark.parametrize("pixels", [np.full((4, 4), 70_000, np.int32), np.full((4, 4), 200, np.float32)])
def test_a_tiff_of_unknown_range_is_refused(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "deep.tif")
    with pytest.raises(stillgraph.StillgraphError, match=r"deep\.tif has .* which value is white"):
        read_photo(tmp_path / "deep.tif")


def test_a_tiff_of_16_bits(tmp_path):
    Image.fromarray(np.full((4, 4), 13107, np.uint16)).save(tmp_path / "deep.tif")
    np.testing.assert_allclose(read_photo(tmp_path / "deep.tif"), 0.2)


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json"])
def test_a_sharded_checkpoint(given, tmp_path):
    state, model = moved(1), TinyDetector()
    shards = {key: f"model-{place % 2}.safetensors" for place, key in enumerate(state)}
    for shard in set(shards.values()):
        save_file({key: x for key, x in state.items() if shards[key] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    load_checkpoint(model, tmp_path / given, False, None)
    torch.testing.assert_close(dict(model.state_dict()), state)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(stillgraph.StillgraphError, match=r"model-1\.safetensors"):
        load_checkpoint(model, tmp_path / given, False, None)


def test_a_checkpoint_with_a_numpy_scalar_and_torchs_version(tmp_path):
    state, model = moved(1), TinyDetector()
    torch.save(
        {"model": state, "best": np.float64(0.4), "step": np.int32(3), "torch": torch.__version__}, tmp_path / "a.pt"
    )
    load_checkpoint(model, tmp_path / "a.pt", False, None)
    torch.testing.assert_close(dict(model.state_dict()), state)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_in_which_white_is_zero(dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[0, np.iinfo(dtype).max]], dtype), photometric="miniswhite")
    assert read_photo(tmp_path / "a.tif")[0, :, 0].tolist() == [1, 0]
