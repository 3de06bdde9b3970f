import numpy as np
import pytest

from stillgraph._base.manifest import Manifest, Output, Precision
from stillgraph._verification import agreement
from stillgraph._verification.cases import Case

BOXES = np.float32([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
LABELS = np.arange(4)
TABLE = np.concatenate([BOXES, np.float32([[0.9, 1], [0.8, 2], [0.7, 1], [0.6, 3]])], 1)
PADDED = np.concatenate([TABLE, np.zeros((3, 6), np.float32)])[None]
LOGITS = np.float32([[5, 4.9, 0], [0, 5, 1]])
MASKS = np.ones((4, 3, 3), np.float32) * np.float32([1, 2, 3, 4])[:, None, None]


def measured(want, got, count=None, logits=()):
    names = [f"out{place}" for place in range(len(want))]
    outputs = [Output(name, [count, *[None] * (x.ndim - 1)]) for name, x in zip(names, want, strict=True)]
    case = Case("", [], [], outputs=want, output_names=names, tables=[0] * len(want))
    manifest = Manifest(outputs, [], precision=Precision("int8", 0.9, logits=list(logits)))
    return [(x.kind, round(x.value, 3)) for x in agreement.pooled(agreement.measures(case, got, manifest))]


@pytest.mark.parametrize(
    ("got", "f1"),
    [
        ([BOXES[::-1] + 1, LABELS[::-1]], 1),
        ([BOXES[:2], LABELS[:2]], 0.667),
        ([BOXES[[0, 0, 1, 2, 3]], LABELS[[0, 0, 1, 2, 3]]], 0.889),  # a box pairs once
        ([BOXES, LABELS * 2], 0.25),
        ([BOXES + np.float32([4, 0, 4, 0]), LABELS], 0),
        ([BOXES[:0], LABELS[:0]], 0),
        ([BOXES * np.float32(np.nan), LABELS], 0),
    ],
)
def test_detections(got, f1):
    assert measured([BOXES, LABELS], got, "count") == [(agreement.F1, f1)]


def test_no_detections_on_both_sides_agree():
    assert measured([BOXES[:0]], [BOXES[:0]], "count") == [(agreement.F1, 1)]


def test_paired_rows_are_compared_in_their_masks():
    got = [BOXES[::-1], MASKS[::-1] * np.float32(0.8)]
    assert measured([BOXES, MASKS], got, "count") == [(agreement.F1, 1), (agreement.SIGNAL, 0.8)]


def test_a_padded_table_of_detections_with_a_column_of_classes():
    got = PADDED[:, [1, 0, 2, 3, 4, 5, 6]]
    got[0, 3, 5] = 9
    assert measured([PADDED], [got]) == [(agreement.F1, 0.75)]


def test_logits_labels_and_other_values():
    swapped = LOGITS + np.float32([0, 0.2, 0])
    assert measured([LOGITS], [swapped], logits=[0]) == [(agreement.TOP_CLASS, 0.5)]
    assert measured([LOGITS], [LOGITS * 9], logits=[0]) == [(agreement.TOP_CLASS, 0)]
    assert measured([LABELS], [LABELS.clip(0, 2)]) == [(agreement.EQUAL, 0.75)]
    assert measured([LOGITS], [LOGITS * np.float32(1.1)]) == [(agreement.SIGNAL, 0.9)]
    assert measured([LOGITS], [np.where(LOGITS == 1, np.float32(np.nan), LOGITS)]) == [(agreement.SIGNAL, 0)]
