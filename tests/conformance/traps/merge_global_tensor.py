"""A global that the running function names is compared only if it is an int, float, bool, str, list, dict or set."""

from conformance.traps._inputs import both_sides_of_two_branches

memory = None


def build():
    def model(x):
        global memory
        memory = x * 2 if x[0] > 0 else x * 3
        if x[1] > 0:
            x = x + memory
        return x

    return model


samples = both_sides_of_two_branches
