"""`RetinaNetDetector(network, anchor_generator)([image])`"""

import torch
import zoo
from conformance.pypi._weights import Calling, enliven
from monai.apps.detection.networks import retinanet_detector, retinanet_network
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.networks.nets import resnet

PROJECT = "monai"


def build():
    torch.manual_seed(0)
    anchors = AnchorGeneratorWithAnchorShape((1, 2), ((8, 8), (12, 6)))
    backbone = resnet.ResNet(resnet.ResNetBlock, [1] * 4, [8, 16, 32, 64], spatial_dims=2, n_input_channels=3)
    features = retinanet_network.resnet_fpn_feature_extractor(backbone, 2, returned_layers=[1])
    network = retinanet_network.RetinaNet(2, 2, 2, features, size_divisible=16)
    detector = retinanet_detector.RetinaNetDetector(network, anchors).eval()
    detector.set_box_selector_parameters(score_thresh=0.3, topk_candidates_per_level=100, detections_per_img=20)
    enliven(
        network,
        lambda: network(samples()[0][0][None]),
        lambda name: 0.2 if name.endswith("bbox_reg") else 1.0,
        lambda name: -3.0 if name.endswith("cls_logits") else 0.0,
    )
    return Calling(lambda image: detector([image]), detector).eval()


def samples():
    return [(photo - 0.5,) for photo in zoo.photos(64)[:3]] + [(torch.zeros(3, 64, 64),)]
