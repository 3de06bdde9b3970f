"""`hf:NAME`: a model of transformers, from the hub or a folder, with its own processor or tokenizer."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from PIL.Image import Image

from stillgraph._base.errors import UsageError
from stillgraph._base.manifest import Array
from stillgraph._sources.named import sentences
from stillgraph._sources.named.model import NamedModel

_OF_THE_HUB = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "trust_remote_code")
_TOKENS, _MOST_TOKENS = (32, 128), 512
_SECONDS = (5, 15)
_ONLY_IN_TRAINING = ("masked_spec_embed", "mask_token")
_OWN_CALL = "Write a factory that makes the call that you need, and pass it as file.py:factory."


def load(name: str, pretrained: bool, threshold: float = 0.5, generate: bool = False, **arguments: Any) -> NamedModel:
    hub = {"trust_remote_code": False} | {key: arguments.pop(key) for key in _OF_THE_HUB if key in arguments}
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what matters of its report on the keys goes into the note
    recipe = None if generate else sentences.recipe_of(name, hub)
    whole, missing = _network(name, hub, arguments, has_head=recipe is None)
    network, note = whole, None
    if (
        not generate
        and whole.config.is_encoder_decoder
        and (whole.can_generate() or type(whole) is _base_class(whole.config))
    ):
        network, note = _encoder_of(whole)
    if generate:
        named = _for_generate(whole, name, hub)
    elif hasattr(whole.config, "text_config") and hasattr(whole.config, "vision_config"):
        raise UsageError(f"{name} takes both text and photos. {_OWN_CALL}")
    elif whole.main_input_name == "pixel_values":
        named = _for_photos(network, transformers.AutoImageProcessor.from_pretrained(name, **hub), threshold)
    elif whole.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)
        named = _for_text(network, tokenizer, recipe)
    elif whole.main_input_name in ("input_values", "input_features"):
        named = _for_audio(network, transformers.AutoFeatureExtractor.from_pretrained(name, **hub))
    else:
        raise UsageError(f"{name} takes {whole.main_input_name}, and no photos, text or audio. {_OWN_CALL}")
    lacks = f"its checkpoint lacks {', '.join(missing[:4])}, so those are random." if missing and pretrained else None
    note = " ".join(f"{name}: {x}" for x in (note, named.note, lacks) if x)
    return dataclasses.replace(named, network=whole, classes=_classes(whole.config), note=note or None)


def _network(name: str, hub: dict[str, Any], arguments: dict[str, Any], has_head: bool) -> tuple[Any, list[str]]:
    """With the keys that its checkpoint lacks. An embedder's config may name a head that it does not use."""
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    own_code, declared = stored.get("auto_map", {}), ((has_head and stored.get("architectures")) or ["AutoModel"])[0]
    if own_code and hub["trust_remote_code"]:
        declared = next((auto for auto, target in own_code.items() if str(target).endswith(declared)), declared)
    elif own_code and stored.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"{name} needs Python code from its repository, which is not run unasked. "
            "If you trust it, add --arg trust_remote_code=true."
        )
    kind: Any = getattr(transformers, declared, transformers.AutoModel)
    network, loaded = kind.from_pretrained(
        name, output_loading_info=True, **{"dtype": torch.float32, **hub, **arguments}
    )
    return network.eval(), sorted(key for key in loaded["missing_keys"] if not key.endswith(_ONLY_IN_TRAINING))


def _base_class(config: Any) -> Any:
    return transformers.MODEL_MAPPING.get(type(config), None)


def _encoder_of(whole: Any) -> tuple[Any, str | None]:
    """DETR has a decoder too, which needs no input of its own."""
    if "decoder_input_ids" not in inspect.signature(whole.forward).parameters:
        return whole, None
    return (
        whole.get_encoder(),
        "the file holds its encoder alone. For the decoder too, add --generate.",
    )


def _classes(config: Any) -> list[str]:
    named = getattr(config, "id2label", None) or {}
    names = [str(named.get(label, label)) for label in range(max(named, default=-1) + 1)]
    return [] if all(name.startswith("LABEL_") for name in names) else names


class _Forward(torch.nn.Module):
    """The network on tensors by position, and what is made of its outputs."""

    def __init__(self, network: Any, names: Sequence[str], finish: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.network, self.names, self.finish = network, names, finish
        self.options = {"use_cache": False} if "use_cache" in inspect.signature(network.forward).parameters else {}

    def forward(self, *tensors: torch.Tensor) -> Any:
        inputs = dict(zip(self.names, tensors, strict=True))
        outputs = self.network(**inputs, **self.options)
        return self.finish(outputs, inputs) if self.finish else _tensors_of(outputs)


def _tensors_of(outputs: Any) -> dict[str, torch.Tensor]:
    return {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}


def _taken_by(network: Any, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in inspect.signature(network.forward).parameters]


def _for_generate(model: Any, name: str, hub: dict[str, Any]) -> NamedModel:
    """A line of text is a user's message, if the tokenizer has a template for chats."""
    if not model.can_generate() or model.main_input_name not in ("input_ids", "input_values", "input_features"):
        raise UsageError(f"{name} is a {type(model).__name__}, which generates no text from text or audio.")
    if model.main_input_name != "input_ids":
        audio = _for_audio(model, transformers.AutoFeatureExtractor.from_pretrained(name, **hub))
        return dataclasses.replace(audio, model=model, lengths=())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)

    def prepare(text: str) -> list[torch.Tensor]:
        if not tokenizer.chat_template:
            return [tokenizer(text, return_tensors="pt")["input_ids"]]
        options: dict[str, Any] = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
        chat: Any = tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)
        return [chat["input_ids"]]

    return NamedModel(model, "text", prepare, ["input_ids"])


def _for_photos(network: Any, processor: Any, threshold: float) -> NamedModel:
    def prepare(photo: Image, size: tuple[int, int] | None) -> list[torch.Tensor]:
        pixels = processor(images=photo, return_tensors="pt")["pixel_values"]
        if size and pixels.shape[-2:] != size:
            resized = photo.resize(size[::-1], getattr(processor, "resample", None))
            as_it_is = {step: False for step in ("do_resize", "do_center_crop", "do_pad") if hasattr(processor, step)}
            pixels = processor(images=resized, return_tensors="pt", **as_it_is)["pixel_values"]
        return [pixels]

    def detections(outputs: Any, inputs: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        sizes = [inputs["pixel_values"].shape[-2:]] * inputs["pixel_values"].shape[0]
        found = processor.post_process_object_detection(outputs, threshold=threshold, target_sizes=sizes)
        return [{name: item[name] for name in ("boxes", "scores", "labels")} for item in found]

    finish = detections if type(network).__name__.endswith("ForObjectDetection") else None
    return NamedModel(_Forward(network, ["pixel_values"], finish), "photos", prepare, ["pixel_values"])


def _for_text(network: Any, tokenizer: Any, recipe: sentences.Recipe | None) -> NamedModel:
    names = _taken_by(network, list(tokenizer("a")))
    limits = tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", None)
    most = min(n for n in (*limits, (recipe and recipe.most_tokens) or _MOST_TOKENS) if n and n > 0)

    def prepare(text: str) -> list[torch.Tensor]:
        tokens = tokenizer(text, truncation=True, max_length=most, return_tensors="pt")
        return [tokens[name] for name in names]

    def with_embedding(outputs: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        assert recipe
        hidden = outputs.last_hidden_state
        return {"last_hidden_state": hidden, "sentence_embedding": recipe.embed(hidden, inputs["attention_mask"])}

    model = _Forward(network, names, with_embedding if recipe and not recipe.unknown else None)
    note = f"the file gives no sentence_embedding, since {recipe.unknown}." if recipe and recipe.unknown else None
    return NamedModel(model, "text", prepare, names, lengths=[*(n for n in _TOKENS if n < most), most], note=note)


def _for_audio(network: Any, extractor: Any) -> NamedModel:
    def features(recording: Array) -> Any:
        return extractor(recording, sampling_rate=rate, return_tensors="pt")

    rate = extractor.sampling_rate
    probes = [features(torch.linspace(-1, 1, seconds * rate).numpy()) for seconds in _SECONDS]
    names = _taken_by(network, list(probes[0]))
    lengths = [probe[names[0]].shape[1] for probe in probes]

    def prepare(recording: Array) -> list[torch.Tensor]:
        return list(map(features(recording).get, names))

    tiers = lengths if len(set(lengths)) > 1 else []  # Whisper pads each recording to 30 seconds
    return NamedModel(_Forward(network, names), "audio", prepare, names, lengths=tiers, sampling_rate=rate)
