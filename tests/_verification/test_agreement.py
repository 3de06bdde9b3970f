import numpy as np
import pytest

from stillgraph._base.manifest import Manifest, Output, Precision
from stillgraph._sources.cases import Case
from stillgraph._verification.compare import agreement
from stillgraph._verification.compare.measures import Explained, by_group, pooled

BOXES = np.float32([[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
LABELS = np.arange(4)
TABLE = np.concatenate([BOXES, np.float32([[0.9, 1], [0.8, 2], [0.7, 1], [0.6, 3]])], 1)
PADDED = np.concatenate([TABLE, np.zeros((3, 6), np.float32)])[None]
LOGITS = np.float32([[5, 4.9, 0], [0, 5, 1]])
MASKS = np.ones((4, 3, 3), np.float32) * np.float32([1, 2, 3, 4])[:, None, None]


def measured(want, got, count=None, logits=()):
    return pooled_over([(want, got)], count, logits)


def pooled_over(samples, count=None, logits=(), inputs=None):
    """The lowest figure of each kind. `inputs` gives a sample's input, whose first axis varies."""
    found, lowest = [], {}
    for want, got in samples:
        names = [f"out{place}" for place in range(len(want))]
        outputs = [Output(name, [count, *[None] * x.ndim][: x.ndim]) for name, x in zip(names, want, strict=True)]
        case = Case("", [inputs(want)] if inputs else [], [], outputs=want, output_names=names, tables=[0] * len(want))
        precision = Precision("int8", 0.9, logits=list(logits))
        found += agreement.measures(case, got, Manifest(outputs, [], inputs=[Output("x", ["n"])], precision=precision))
    for measure in pooled(found):
        lowest[measure.kind] = min(round(measure.value, 3), lowest.get(measure.kind, 1))
    return lowest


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
    assert measured([BOXES, LABELS], got, "count")[agreement.F1] == f1


def test_no_detections_on_both_sides_agree():
    assert measured([BOXES[:0]], [BOXES[:0]], "count") == {agreement.F1: 1}


def test_paired_rows_are_compared_in_their_masks():
    found = measured([BOXES, MASKS], [BOXES[::-1], MASKS[::-1] * np.float32(0.8)], "count")
    assert (found[agreement.F1], found[agreement.SIGNAL]) == (1, 0.8)


def test_a_padded_table_of_detections_with_a_column_of_classes():
    got = PADDED[:, [1, 0, 2, 3, 4, 5, 6]]
    got[0, 3, 5] = 9
    assert measured([PADDED], [got]) == {
        agreement.F1: 0.75,
        agreement.EDGES: 1,
        agreement.SCORES: 1,
        agreement.EXPLAINED: 1,
    }


def test_logits_labels_and_other_values():
    swapped, clear = LOGITS + np.float32([0, 0.2, 0]), LOGITS - np.float32([0, 0.5, 0])
    assert measured([clear], [swapped], logits=[0])[agreement.TOP_CLASS] == 0.5
    assert measured([LOGITS], [swapped], logits=[0])[agreement.TOP_CLASS] == 1  # a near tie
    assert measured([LOGITS], [LOGITS * 9], logits=[0])[agreement.TOP_CLASS] == 0
    assert measured([LABELS], [LABELS.clip(0, 2)]) == {agreement.EQUAL: 0.667}
    assert measured([LOGITS], [LOGITS * np.float32(1.1)])[agreement.SIGNAL] == 0.9
    assert measured([LOGITS], [np.where(LOGITS == 1, np.float32(np.nan), LOGITS)])[agreement.SIGNAL] == 0


def test_r2_is_that_of_all_samples_together():
    want, noise = np.random.default_rng(0).normal(size=(2, 200, 3)) * np.reshape([1, 0.5], (2, 1, 1))
    want += [1000, 20, -300]
    found = pooled_over([([w], [w + n]) for w, n in zip(want, noise, strict=True)])
    assert found[agreement.EXPLAINED] == round(1 - np.square(noise).mean(0).sum() / want.var(0, ddof=1).sum(), 3)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def boxes(raw):
    corners = 100 * np.arange(len(raw), dtype=np.float32)[:, None] + 10 * raw[:, :2]
    return np.concatenate([corners, corners + 50 + 3 * raw[:, 2:4]], 1)


def table(raw):
    return np.concatenate([boxes(raw), 0.8 + 0.03 * raw[:, 4:5], np.ones_like(raw[:, :1]), raw[:, 5:]], 1)


def head(raw):
    return [np.concatenate([320 + 100 * raw[:, :4], sigmoid(2 * raw[:, 4:] - 5)], 1)]


def replaced(place, change):
    """A file whose network is right, but for that part of its values."""

    def wrong(raw, rng):
        raw = raw.copy()
        raw[place] = change(raw[place], rng)
        return raw

    return wrong


CHANGES = {
    "the mean": lambda x, rng: 0,
    "the lowest": lambda x, rng: -30,
    "shuffled": lambda x, rng: rng.permuted(x, axis=None) if x.size > 3 else normal(rng, *x.shape),
}
ALL, COLUMN = np.s_[...], np.s_[:, 4]
# The shape of the network's values, the outputs from those, the part that a useless file gets wrong, and options.
OUTPUTS = {
    "a number about 20": ((), lambda raw: [np.asarray(20 + raw / 5)], ALL, {}),
    "columns with means of their own": ((1, 3), lambda raw: [raw + np.float32([900, 20, -50])], ALL, {}),
    "a small column beside a large one": ((16, 2), lambda raw: [raw * np.float32([1e3, 1])], np.s_[:, 1], {}),
    "offsets to anchors": ((40, 2), lambda raw: [raw + 9 * np.arange(40, dtype=np.float32)[:, None]], ALL, {}),
    "logits with one top class": ((1, 3), lambda raw: [raw + np.float32([30, 0, 0])], ALL, {"logits": [0]}),
    "values beside a mask": ((4, 9), lambda raw: [np.where(raw > 1.5, np.float32(-1e9), raw)], np.s_[:, :5], {}),
    "the scores of a raw head": ((1, 84, 50), head, np.s_[:, 4:], {}),
    "a rare mask": ((40, 40), lambda raw: [raw > 2], ALL, {}),
    "labels, most of them 0": ((300,), lambda raw: [(raw - 1).clip(0).round().astype(int)], ALL, {}),
    "high scores": ((9, 5), lambda raw: [boxes(raw), 0.8 + 0.03 * raw[:, 4]], COLUMN, {"count": "n"}),
    "scores in a table": ((9, 5), lambda raw: [table(raw)], COLUMN, {"count": "n"}),
    "scores in a fixed table": ((9, 5), lambda raw: [table(raw)[None]], COLUMN, {}),
    "coefficients in a table": ((9, 12), lambda raw: [table(raw)], np.s_[:, 5:], {"count": "n"}),
    "the masks of boxes": ((9, 99), lambda raw: [boxes(raw), raw[:, 4:] > 1.7], np.s_[:, 4:], {"count": "n"}),
    "a list of values about 20": ((30, 3), lambda raw: [20 + raw / 5], ALL, {"count": "n"}),
    "a value for each token": ((30,), lambda raw: [20 + raw / 5], ALL, {"count": "n", "inputs": lambda want: want[0]}),
}


def lowest(name, network, samples=8):
    shape, outputs, _, options = OUTPUTS[name]
    rng = np.random.default_rng(0)
    values = [normal(rng, *shape) for _ in range(samples)]
    return min(pooled_over([(outputs(x), outputs(network(x, rng))) for x in values], **options).values())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_useless_file_fails(name, change):
    assert lowest(name, replaced(OUTPUTS[name][2], CHANGES[change])) < 0.85


@pytest.mark.parametrize("samples", [1, 2, 8])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_file_with_a_little_noise_passes(name, samples):
    assert lowest(name, lambda x, rng: x + normal(rng, *x.shape) / 200, samples) > 0.95


def test_one_sample_is_measured_against_its_own_means():
    want = normal(np.random.default_rng(0), 64, 2) + np.float32([200, 20])
    assert measured([want], [np.zeros_like(want) + want.mean(0)])[agreement.EXPLAINED] < 0.1


def test_an_output_that_only_rounding_moves_is_not_held_to_that():
    rng = np.random.default_rng(0)
    samples = [[[1 + normal(rng, 8) * np.float32(1e-7)] for _ in range(2)] for _ in range(8)]
    assert min(pooled_over(samples).values()) == 1


@pytest.mark.parametrize(("error", "passes"), [(0.1, True), (3, False)])
def test_held_out_samples_that_are_all_alike(error, passes):
    def group(values, error):
        return pooled(Explained.of("", "", np.array([x]), np.array([x + error]), []) for x in values)

    groups = {"calibration": group([-4.0, 4, -3, 5], 0), "held out": group([4.0, 4.01, 4.02, 4.03], error)}
    assert [value > 0.9 for _, _, value in by_group(groups)] == [True, passes]


def test_boxes_that_pair_but_are_shifted():
    assert measured([BOXES], [BOXES + np.float32([2, 0, 2, 0])], "count") == {agreement.F1: 1, agreement.EDGES: 0.8}


def test_a_row_that_comes_or_goes_does_not_spoil_those_after_it():
    scores = 0.8 + normal(np.random.default_rng(0), 200) / 100
    assert min(measured([scores], [scores[1:]], "count").values()) > 0.99
