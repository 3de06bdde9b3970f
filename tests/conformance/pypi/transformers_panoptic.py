"""`Mask2FormerImageProcessor().post_process_panoptic_segmentation(outputs, target_sizes=...)`"""

import types

import torch
import transformers

PROJECT = "transformers"
QUERIES = 20


def build():
    processor = transformers.Mask2FormerImageProcessor()

    def segment(classes, masks):
        outputs = types.SimpleNamespace(class_queries_logits=classes, masks_queries_logits=masks)
        found = processor.post_process_panoptic_segmentation(outputs, label_ids_to_fuse={0}, target_sizes=[(48, 64)])
        return found[0]["segmentation"]

    return segment


def samples():
    generator, found = torch.Generator().manual_seed(0), []
    for spread in (3, 2, 4, 0):
        masks = torch.full((1, QUERIES, 24, 24), -8.0) + torch.randn(1, QUERIES, 24, 24, generator=generator)
        for mask, (y, x) in zip(masks[0], torch.randint(0, 20, (QUERIES, 2), generator=generator), strict=True):
            mask[y : y + 5, x : x + 5] += 14
        found.append((torch.randn(1, QUERIES, 6, generator=generator) * spread, masks))
    return found


ANY_DTYPE = True
