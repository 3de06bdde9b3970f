"""y.data = ... (and y.set_) on a traced tensor is dropped."""

from conformance.traps._inputs import rows_of_four

MAY_DECLINE = True


def build():
    def model(x):
        y = x * 2
        y.data = y.data.clamp(max=6)
        return y

    return model


samples = rows_of_four
