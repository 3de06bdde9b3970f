"""facenet-pytorch's trained MTCNN, all three stages, from its own entry point. It answers None for no face."""

import torch
from facenet_pytorch import MTCNN
from skimage import data


def build():
    net = MTCNN(keep_all=True, min_face_size=40).eval()
    return lambda photo: net.detect(photo)[0]


def samples():
    face = torch.from_numpy(data.astronaut()[::2, ::2].copy())
    return [
        (p.contiguous(),) for p in (face[:160, 32:192], face[:160, 32:192].flip(1), face[96:, 96:], face[4:164, :160])
    ]


ANY_DTYPE = True
