"""Models of text, speech and vision with their usual varying sizes, at full capacity, beside torch's dynamic export.

They are transformers' own classes at published sizes, with seeded weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import common
import torch
import transformers as tf
import zoo
from torch.nn import functional as F

import stillgraph

Tensors = tuple[torch.Tensor, ...]


class Called(torch.nn.Module):
    def __init__(self, net: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.net, *tensors)


@dataclass
class Subject:
    net: torch.nn.Module
    call: Callable[..., Any]
    example: Tensors
    full: Tensors  # at the capacities
    axes: list[dict[int, str]] = field(default_factory=list)  # of each input
    can_be_traced: bool = True  # else torch's exporter would freeze its branches


def _text(net: torch.nn.Module, call: Callable[..., Any], tokens: int = 128) -> Subject:
    ids = torch.randint(10, 9000, (1, tokens))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return Subject(net, call, (ids[:, -20:], mask[:, -20:]), (ids, mask), [{1: "tokens"}] * 2)


def _encoder(net: torch.nn.Module) -> Subject:
    return _text(net, lambda net, ids, mask: net(ids, attention_mask=mask).last_hidden_state)


def _decoder(net: torch.nn.Module) -> Subject:
    return _text(net, lambda net, ids, mask: net(ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits)


def _images(net: torch.nn.Module, call: Callable[..., Any], side: int) -> Subject:
    image = torch.rand(1, 3, side, side)
    return Subject(net, call, (image[..., : side * 3 // 4, : side // 2],), (image,), [{2: "height", 3: "width"}])


def distilbert() -> Subject:
    return _encoder(tf.DistilBertModel(tf.DistilBertConfig()))


def t5_encoder() -> Subject:
    return _encoder(tf.T5EncoderModel(tf.T5Config()))


def distilgpt2() -> Subject:
    return _decoder(tf.GPT2LMHeadModel(tf.GPT2Config(n_layer=6)))


def smollm2() -> Subject:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    return _decoder(tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=49152, num_hidden_layers=30, **sizes)))


def wav2vec2() -> Subject:
    net, sound = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config()), torch.randn(1, 64_000)
    return Subject(net, lambda net, x: net(x).logits, (sound[:, :16_000],), (sound,), [{1: "samples"}])


def whisper_decoder() -> Subject:
    net, ids, heard = (
        tf.WhisperModel(tf.WhisperConfig()).decoder,
        torch.randint(9000, (1, 64)),
        torch.randn(1, 1500, 384),
    )

    def call(net: torch.nn.Module, ids: torch.Tensor, heard: torch.Tensor) -> torch.Tensor:
        return net(ids, torch.ones_like(ids), encoder_hidden_states=heard, use_cache=False).last_hidden_state

    return Subject(net, call, (ids[:, :8], heard), (ids, heard), [{1: "tokens"}, {}])


def bilstm() -> Subject:
    """The size of DeepSpeech 2's recurrent part, on 4 s of filter banks."""
    net, frames = torch.nn.LSTM(80, 512, 3, batch_first=True, bidirectional=True), torch.randn(1, 400, 80)
    return Subject(net, lambda net, x: net(x)[0], (frames[:, :50],), (frames,), [{1: "frames"}])


def resnet50() -> Subject:
    return _images(tf.ResNetForImageClassification(tf.ResNetConfig()), lambda net, x: net(x).logits, 320)


def segformer() -> Subject:
    return _images(tf.SegformerForSemanticSegmentation(tf.SegformerConfig()), lambda net, x: net(x).logits, 384)


def letterboxed_detector() -> Subject:
    def call(net: torch.nn.Module, photo: torch.Tensor) -> Any:
        height, width = photo.shape[:2]
        gain = min(320 / height, 320 / width)
        rows, columns = round(height * gain), round(width * gain)
        image = F.interpolate(photo.permute(2, 0, 1)[None].float(), (rows, columns), mode="bilinear") / 255
        return net(F.pad(image, (0, 320 - columns, 0, 320 - rows), value=0.45))

    photo = (F.interpolate(zoo.photos()[0][None], (1080, 1920), mode="bilinear")[0] * 255).byte().permute(1, 2, 0)
    example, axes = (photo[::2, ::3].contiguous(),), [{0: "height", 1: "width"}]
    return Subject(zoo.build("retinanet_resnet50_fpn"), call, example, (photo.contiguous(),), axes, can_be_traced=False)


def superpoint_superglue() -> Subject:
    detector = tf.SuperPointConfig(max_keypoints=128)
    net = tf.SuperGlueForKeypointMatching(tf.SuperGlueConfig(keypoint_detector_config=detector.to_dict()))
    for layer in (x for x in net.keypoint_detector.modules() if isinstance(x, torch.nn.Conv2d)):
        torch.nn.init.kaiming_normal_(layer.weight)  # else all scores tie
    pair = (torch.stack(zoo.photos()[:2])[None, ..., :240, :],)

    def call(net: torch.nn.Module, pair: torch.Tensor) -> Tensors:
        found = net(pair)
        return found.keypoints, found.matches, found.matching_scores

    return Subject(net, call, pair, pair, can_be_traced=False)


def sam_decoder() -> Subject:
    net = tf.SamModel(tf.SamConfig(vision_config={"num_hidden_layers": 0, "global_attn_indexes": []}))

    def call(net: torch.nn.Module, seen: torch.Tensor, points: torch.Tensor, labels: torch.Tensor) -> Tensors:
        found = net(image_embeddings=seen, input_points=points, input_labels=labels)
        return F.interpolate(found.pred_masks[0], (1024, 1024), mode="bilinear"), found.iou_scores

    full = torch.randn(1, 256, 64, 64), 1024 * torch.rand(1, 1, 8, 2), torch.ones(1, 1, 8, dtype=torch.long)
    return Subject(net, call, (full[0], full[1][:, :, :2], full[2][:, :, :2]), full, [{}, {2: "points"}, {2: "points"}])


MODELS = {
    build.__name__: build
    for build in (
        *(distilbert, t5_encoder, distilgpt2, smollm2, wav2vec2, whisper_decoder, bilstm),
        *(resnet50, segformer, letterboxed_detector, superpoint_superglue, sam_decoder),
    )
}


def measure(name: str, provider: str, seconds: float, folder: Path) -> dict[str, Any]:
    torch.manual_seed(0)
    subject = MODELS[name]()
    model, names = Called(subject.net, subject.call).eval(), [f"input_{at}" for at in range(len(subject.full))]
    axes = {name: own for name, own in zip(names, subject.axes, strict=False) if own}
    capacity = {
        axis: x.shape[at] for x, own in zip(subject.full, subject.axes, strict=False) for at, axis in own.items()
    }
    options = {"input_names": names, "dynamic_axes": axes}
    result, export_s = common.timed(
        lambda: stillgraph.export(model, subject.example, folder / "static.onnx", capacity=capacity, **options)
    )
    ours, arrays = stillgraph.load(result.path, provider=provider, threads=1), [x.numpy() for x in subject.full]
    if subject.can_be_traced:
        common.export_with_torch(model, subject.full, folder / "dynamic.onnx", dynamo=False, **options)
        peer = common.on_one_thread(folder / "dynamic.onnx", arrays)
    else:
        peer = torch.no_grad()(lambda: model(*subject.full))
    with common.torch_on_one_thread():
        times = common.interleaved({"ours": lambda: ours(*arrays), "peer": peer}, seconds / 10)
    return {
        "sizes": ", ".join(f"{axis} {size:,}" for axis, size in capacity.items()) or "found in the data",
        "peer": "dynamo=False" if subject.can_be_traced else "eager",
        "peer_ms": min(times["peer"]),
        "ratio": common.ratio(times["ours"], times["peer"]),
        "nodes": result.nodes,
        "export_s": export_s,
        "summary": str(result),
    }
