"""The text of a stand-in. Where it is only logged a placeholder serves, and else Python needs the value."""

from __future__ import annotations

from types import FrameType

from stillgraph._base.refusals import Unsupported
from stillgraph._python.origins import model_frames, owner
from stillgraph._python.texts import ends_in_a_log, is_in_logging
from stillgraph._torch.private import ASSERTIONS
from stillgraph.exporters.from_torch.control import entries
from stillgraph.exporters.lowering import oracle

PLACEHOLDER = "<depends on the data>"


def refusal() -> Unsupported:
    return Unsupported(
        "This makes text of a value that depends on the data, and does more with it than print or log it.",
        "Use the value itself, give an int a small range (min(n, 10), clamp), or replace the function with a hook.",
    )


def is_only_logged() -> bool:
    """For text that the running model is making."""
    frames = list(model_frames()) if oracle.is_capturing() else []
    if not frames or is_in_logging(frames[0]):
        return True
    own = [frame for frame in frames if owner(frame.f_code.co_filename) in ("user", "package")]
    return any(is_logged_from(frame, is_result=False) for frame in {frames[0], *own[:1]})


def is_logged_from(frame: FrameType, is_result: bool = True, is_native: bool = False) -> bool:
    return ends_in_a_log(frame, None if entries.has_redirected_output() else ASSERTIONS, is_result, is_native)
