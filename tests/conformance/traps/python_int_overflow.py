"""Python's unbounded ints are computed in int64, with no check."""

from conformance.traps._inputs import rows_of_four

MAY_DECLINE = True


def build():
    return lambda x: x + 10 ** (7 * x.argmax().item()) / 1e21


samples = rows_of_four
