"""`split=True`: the network and the decisions as files of their own, beside the whole one."""

from __future__ import annotations

from stillgraph._base.errors import RefusalError
from stillgraph._onnx.files import files_of, read_model
from stillgraph._onnx.parts import pieces_of
from stillgraph._sources.cases import Case
from stillgraph.exporters.graphs import Written, verified_again
from stillgraph.exporters.jobs.job import Job
from stillgraph.exporters.to_onnx.model import MAX_INLINE_BYTES
from stillgraph.exporters.to_onnx.saving import Staged

_MOST_PARTS = 16


def split(job: Job, written: Written, files: Staged, example: Case) -> None:
    job.progress.enter("split")
    if sum(file.stat().st_size for file in files_of(written.path)) > MAX_INLINE_BYTES:
        raise RefusalError("Each part holds its own weights, so a model above 2 GB cannot be split. Leave out split.")
    if not (pieces := pieces_of(read_model(written.path, weights=True))):
        raise RefusalError("The model has no convolution or product with learned weights, so no network to split off.")
    if len(pieces) > _MOST_PARTS:
        raise RefusalError(
            f"Network and decisions take turns, so the split would have {len(pieces)} parts, and {_MOST_PARTS} is the "
            "limit. Leave out split, or export one turn of the model's loop."
        )
    written.manifest = files.write_parts(written.manifest, pieces)
    if job.options.verify:
        written.report = verified_again(job, written.path, example, "The parts failed their check")
