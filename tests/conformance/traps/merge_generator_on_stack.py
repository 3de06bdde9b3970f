"""A generator that a for loop runs over is on the stack, so its locals are not compared."""

from conformance.traps._inputs import both_sides_of_two_branches


def gains(x):
    boost = 2.0 if x[0] > 0 else 3.0
    yield 1.0
    yield boost


def build():
    def model(x):
        for gain in gains(x):  # noqa: B007
            if x[1] < 0:
                break
        if x[2] > 0:
            x = x * gain
        return x

    return model


samples = both_sides_of_two_branches
