"""`DetrImageProcessor` on a uint8 photo of any size, `DetrForObjectDetection`, `post_process_object_detection`"""

import torch
import transformers
import zoo
from conformance.pypi._weights import Calling, enliven

PROJECT = "transformers"
OPTIONS = {"input_names": ["photo"], "dynamic_axes": {"photo": {1: "h", 2: "w"}}, "capacity": {"h": 240, "w": 320}}
SIZE = {"shortest_edge": 96, "longest_edge": 160}


def small_config():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4)
    backbone.out_features = ["stage1", "stage2", "stage3", "stage4"]
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    return transformers.DetrConfig(backbone_config=backbone, d_model=128, num_queries=20, num_labels=5, **layers)


def build():
    torch.manual_seed(0)
    net, processor = transformers.DetrForObjectDetection(small_config()), transformers.DetrImageProcessor(size=SIZE)
    torch.nn.init.normal_(net.model.query_position_embeddings.weight)

    def detect(photo):
        inputs = processor(images=photo, return_tensors="pt", input_data_format="channels_first")
        return processor.post_process_object_detection(net(**inputs), 0.4, target_sizes=[photo.shape[1:]])

    enliven(net, lambda: detect(*samples()[0]), lambda name: 2.0 if "q_proj" in name or "k_proj" in name else 1.0)
    return Calling(detect, net).eval()


def samples():
    sizes = (200, 300), (240, 130), (150, 150), (60, 320)
    photos = [(photo[:, :h, :w] * 255).byte() for photo, (h, w) in zip(zoo.photos(320), sizes, strict=True)]
    return [(photo,) for photo in (*photos, torch.zeros_like(photos[0]))]
