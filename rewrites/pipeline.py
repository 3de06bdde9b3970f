"""The passes from a captured program to a static one, in their order."""

from __future__ import annotations

from stillgraph._base.targets import Target
from stillgraph.rewrites.passes import Pass, find_pass

PIPELINE = (
    "padding.bound_by_branches",
    "optimize.share_layers",
    "optimize.multiply_in_pieces",
    "legalize.unroll_recurrent",
    "nms.expand_assignments",
    "nms.expand_nms",
    "padding.fuse_filters",
    "legalize.keep_tails",
    "legalize.keep_extremes",
    "padding.merge_pyramids",
    "padding.pad_sizes",
    "padding.share_noise",
    "optimize.count_among_best",
    "optimize.split_topk",
    "optimize.fold_into_convolutions",
    "optimize.write_rows_once",
    "optimize.batch_loops",
    "optimize.take_rows_early",
    "optimize.gather_whole_rows",
    "optimize.simplify_layouts",
    "legalize.keep_integers_exact",
    "legalize.keep_sums_accurate",
)
# These look at what the target's passes have left.
LAST = ("legalize.checks.check_integer_width", "legalize.checks.check_tie_order", "legalize.checks.probe_runtime")


def passes_for(target: Target) -> list[Pass]:
    """Each of the target's own passes runs last in the stage that it requires."""
    passes = [find_pass(path) for path in PIPELINE]
    for added in map(find_pass, target.passes):
        passes.insert(sum(earlier.ensures <= added.requires for earlier in passes), added)
    return [*passes, *map(find_pass, LAST)]
