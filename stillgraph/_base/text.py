"""Users' text, made safe to show."""

from __future__ import annotations

import re


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal or break XML."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], text)
