"""The built-in functions that are written anew give what the originals give, also where those raise."""

import copy
import pickle

import pytest

from stillgraph.exporters.from_torch.dispatch.builtins import REWRITES

REPLACED = {f.__name__: REWRITES.globals[id(f)] for f in (sum, list, tuple, map, filter, zip, min, max, type)}
CALLS = """
sum(g(1, 2), 5), sum(g(1, 2), start=0.5), sum(g()), sum(g([1], [2]), [])
sum(g(*[0.1] * 10)), sum(g(1, 1e100, 1, -1e100))
sum(g("a"), "")
sum(g("a"))
sum(g(1), 1, start=2)
sum(g(1), first=2)
sum(3)
sum()
list(g(1, 2)), list(), list("ab"), tuple(g(1, 2)), tuple(), tuple(map(lambda v: -v, [1]))
list(g(), g())
list(iterable=g())
max(g(1, 3.0, 3)), min(g(2.0, 2)), max(g(), default=4), min([], default=None, key=abs), max(1, -2, key=abs)
max(g(nan, 1)), max(g(1, nan, 2)), min(g(1, nan, 0), key=float), max(g(None)), max(g(1, 2), key=None)
max(g())
max(1, 2, default=3)
max(g(1, "a"))
max(1)
max(g(1), other=1)
list(zip(g(1, 2), "abc")), list(zip("a", g(1, 2))), list(zip()), list(zip(g(1), g(2), strict=True))
list(zip(g(1, 2), "a", strict=True))
list(zip(g(1), g(1), "ab", strict=True))
list(zip(g(1), g(1), "", strict=True))
zip(g(), 3)
(lambda items: (list(zip(items, items)), list(items)))(g(1, 2, 3))
list(filter(None, g(0, 1, "", "a"))), list(filter(lambda v: v % 2, range(5))), list(map(pow, g(2, 3), g(2, 2)))
list(map(lambda v: next(iter(v)), [[1], [], [2]]))
filter(None)
map(abs, 3)
[(type(x), x.__class__, isinstance(x, Zip), repr(x)[:9]) for x in (zip(g()), map(abs, g()), filter(None, g()))]
list(copy.copy(zip(g(1, 2)))), list(pickle.loads(pickle.dumps(map(abs, Countdown(2)))))
"""


class Countdown:
    def __init__(self, left):
        self.left = left

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


def outcome(call, replaced):
    taken = []

    def g(*items):
        for item in items:
            taken.append(item)
            yield item

    names = {"g": g, "nan": float("nan"), "Zip": zip, "copy": copy, "pickle": pickle, "Countdown": Countdown}
    try:
        return repr((eval(call, names | replaced), taken))
    except (TypeError, ValueError) as error:
        return repr((error, taken))


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_it_does_what_the_original_does(call):
    assert outcome(call, REPLACED) == outcome(call, {})
