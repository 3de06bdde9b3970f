"""Trained models in float16 and int8. They are downloaded from Hugging Face."""

import pytest
import torch
import zoo
from torchvision.transforms import functional as F

import stillgraph
from stillgraph._verification.compare import agreement

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("precision", ["float16", "int8"])]
MOST_SIZE = {"float16": 0.55, "int8": 0.35}
SUBJECTS = ("The film", "Her latest novel", "That long dinner", "The second act")
VERDICTS = ("was a joy from start to finish", "bored everyone in the room", "is clever and warm", "falls flat")


def assert_agrees(model, samples, precision, path):
    result = stillgraph.export(model, samples[0], path, samples=samples[1:], precision=precision)
    print(result)
    assert result.report.passed and result.report.held_out
    assert {found.kind for found in result.report.agreements} == {agreement.TOP_CLASS, agreement.EXPLAINED}
    listed = sum(layer.bytes for layer in result.precision.kept)  # what reaching the agreement has cost
    assert path.stat().st_size - listed < MOST_SIZE[precision] * sum(x.nbytes for x in model.parameters())


def test_a_classifier(precision, path):
    import timm

    crops = [crop for photo in zoo.photos(256) for crop in F.five_crop(photo, [224, 224])]
    samples = [(F.normalize(crop, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None],) for crop in crops]
    assert_agrees(timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), samples, precision, path)


def test_a_text_model(precision, path):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [f"{subject} {verdict}." for subject in SUBJECTS for verdict in VERDICTS]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, padding="max_length", max_length=16)
    pairs = zip(tokens["input_ids"], tokens["attention_mask"], strict=True)
    samples = [(torch.tensor([ids]), torch.tensor([mask])) for ids, mask in pairs]
    assert_agrees(transformers.AutoModelForSequenceClassification.from_pretrained(name), samples, precision, path)
