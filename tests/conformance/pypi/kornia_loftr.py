"""`LoFTR()({"image0": a, "image1": b})`, the matches between two frames"""

import copy

import kornia
import torch
import zoo
from conformance.pypi._weights import Calling
from kornia.feature.loftr.loftr import default_cfg

PROJECT = "kornia"


def build():
    torch.manual_seed(0)
    config = copy.deepcopy(default_cfg)
    config["match_coarse"] |= {"thr": 0.05, "dsmax_temperature": 0.02}
    net = kornia.feature.LoFTR(None, config).eval()
    return Calling(lambda a, b: net({"image0": a, "image1": b}), net).eval()


def samples():
    greys = [photo.mean(0)[None, None] for photo in zoo.photos(96)[:2]]
    return [*((grey, grey.roll(8, 3)) for grey in greys), (greys[0], torch.zeros_like(greys[0]))]
