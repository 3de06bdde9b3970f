"""`create_model(name, bench_task="predict", soft_nms=True)(images)`"""

import effdet
import torch
import zoo
from conformance.pypi._weights import enliven

PROJECT = "effdet"


def build():
    torch.manual_seed(0)
    options = {"num_classes": 4, "image_size": (128, 128), "pretrained_backbone": False, "soft_nms": True}
    bench = effdet.create_model("tf_efficientdet_lite0", bench_task="predict", **options)

    def bias(name):
        return -10.0 if name.endswith("class_net.predict.conv_pw") else 0.0

    def spread(name):
        return 0.2 if name.endswith("box_net.predict.conv_pw") else 1.0

    enliven(bench, lambda: bench.model(*samples()[0]), spread, bias)
    return bench


def samples():
    return [(photo[None] - 0.5,) for photo in zoo.photos(128)[:3]]
