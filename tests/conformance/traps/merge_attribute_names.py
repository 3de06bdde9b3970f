"""The values of an object's attributes are compared, but not their names."""

import types

from conformance.traps._inputs import both_sides_of_two_branches


def build():
    def model(x):
        options = types.SimpleNamespace()
        if x[0] > 0:
            options.flip = True
        else:
            options.blur = True
        if x[1] > 0:
            x = x.flip(0) if getattr(options, "flip", False) else x * 0.5
        return x

    return model


samples = both_sides_of_two_branches
