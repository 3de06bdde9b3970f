"""The one way in which a capture starts again.

What a capture has learnt only grows: edited code, the plan for merging, capacities, the plan for state. Each restart
adds to it, and names its topic and subject. A model has finitely many subjects, each of which may cause a bounded
number of restarts, so the capture ends.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Hashable

from stillgraph._base import scoped
from stillgraph._base.refusals import Refused

_MOST_RESTARTS = 512  # for one subject


class Abandoned(BaseException):
    """The run must not go on."""


class Rerun(Abandoned):
    """This run does not count, for the reason that it is given. The earlier ones still do."""


class Topic(enum.Enum):
    """What a restart adds to."""

    CODE = "edited code"
    NUMPY = "the instructions that give data to NumPy"
    STOPS = "functions that can resume"
    MERGING = "the plan for merging"
    JOINS = "what may not join"
    CAPACITY = "the capacities of loops"
    STATE = "the plan for state"
    OBJECTS = "the objects that are followed"


# Past these, the capture goes on without what it could still learn.
_BUDGETS = {Topic.CODE: 16, Topic.NUMPY: 500, Topic.STOPS: 32, Topic.MERGING: 12, Topic.STATE: 256}


class Restart(Abandoned):
    """The runs so far may have gone otherwise, given what has just been learnt."""

    def __init__(self, topic: Topic, reason: str, subject: Hashable = None) -> None:
        super().__init__(reason)
        self.topic, self.reason, self.subject = topic, reason, subject


class Restarts(Counter[tuple[Topic, Hashable]]):
    """How often one capture has started again, by topic and subject."""

    def note(self, restart: Restart) -> None:
        self[restart.topic, restart.subject] += 1
        if self[restart.topic, restart.subject] > _MOST_RESTARTS:
            raise Refused(f"The capture has started again {_MOST_RESTARTS} times, since {restart.reason}.")


def may_learn(topic: Topic, subject: Hashable = None) -> bool:
    return scoped.get(Restarts)[topic, subject] < _BUDGETS[topic]
