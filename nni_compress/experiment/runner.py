"""Run an experiment's stages in order, from the start or from a checkpoint."""

from __future__ import annotations

import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nni_compress.errors import ConfigError, inside, listing
from nni_compress.execution.models import clean_copy
from nni_compress.experiment.checkpoint import Checkpoints, History, set_random_state
from nni_compress.experiment.exports import check_exports
from nni_compress.experiment.job import Job, make_job
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages import STAGES
from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.log import RunLog
from nni_compress.experiment.stages.settings import is_for_text, is_quantizing
from nni_compress.experiment.stages.single_call import BlockPruneStage
from nni_compress.layers.blocks import find_stacks
from nni_compress.pruners.mask_set import finalize


def checked_job(spec: Spec) -> Job:
    """Build the job, check that every stage can be built for it, and return it.

    Nothing is trained. A built-in data set that isn't on disk is not downloaded; blank images take
    its place.
    """
    _check_stages(job := make_job(spec, download=False), spec)
    return job


def _check_stages(job: Job, spec: Spec) -> None:
    check_exports(job, spec["export"], is_quantized=any(map(is_quantizing, spec["stages"])))
    stand_in = replace(job, model=clean_copy(job.model))
    for index in range(len(spec["stages"])):
        _make_stage(stand_in, spec, index)


def ready_job(spec: Spec) -> Job:
    """Check the experiment, and return a job with its real data, downloading that if necessary."""
    job = make_job(spec, download=False)
    with warnings.catch_warnings(action="ignore"):  # a stage repeats its warnings when it is run
        _check_stages(job, spec)
    return make_job(spec, download=True) if job.data.is_blank else job


def _make_stage(job: Job, spec: Spec, index: int) -> Stage:
    ((kind, settings),) = spec["stages"][index].items()
    with inside("stages", index, kind):
        if kind == "prune" and spec["model"].get("offload"):
            return BlockPruneStage(job, settings)
        return STAGES[kind](job, settings)


def run_stages(job: Job, spec: Spec, folder: Path, *, is_quiet: bool = False) -> History:
    """Run the stages that remain, and return the history. The final model is left in `job.model`.

    If `folder` has a checkpoint, the run continues from it. A new one is written after each epoch
    and each stage.

    Args:
        is_quiet: Print no progress, and write no TensorBoard files.
    """
    checkpoints, leads = Checkpoints(folder / "checkpoint"), job.ranks.rank == 0
    if (is_offloaded := spec["model"].get("offload")) and job.ranks.size > 1:
        raise ConfigError("an offloaded model is compressed by one process; leave torchrun out")
    history, stage_state, random_state = History(), None, None
    if job.data.own_text is not None:
        checkpoints.fill_own_text(job)
    with job.ranks.together():
        if leads:
            checkpoints.check_data(job)
    if is_resumed := job.ranks.first(leads and checkpoints.exist()):
        history, stage_state, random_state = checkpoints.restore(job)

    curves = folder / "tensorboard" if leads and not is_quiet else None
    with closing(RunLog(curves, history.points)) as log:
        if job.data.classes:
            log.say(f"The classes are numbered in this order: {', '.join(job.data.classes)}")
        if job.data.features:
            log.say(f"The features go to the model in this order: {listing(job.data.features, 20)}")
        if is_resumed and len(history.stages) < len(spec["stages"]):
            log.say(f"Resuming in stage {len(history.stages)}, after {history.points[-1]['title']}")
        if not history.points:
            log.point("the start", {"metric": job.shared_metric()}, job.model)
        for index in range(len(history.stages), len(spec["stages"])):
            stage, (kind,) = _make_stage(job, spec, index), spec["stages"][index]
            # Each finished block is then kept, so that the stage itself can be resumed.
            by_block = is_offloaded or _may_go_by_block(job, spec["stages"][index])
            job.scratch = checkpoints.folder / f"stage-{index}" if by_block else None
            if stage_state is not None:
                stage.load_state_dict(stage_state)
            if random_state is not None:
                set_random_state(job, random_state)
            stage_state = random_state = None

            with inside("stages", index, kind):
                for _ in stage.run(log):
                    log.flush()
                    checkpoints.save(job, history, stage.state_dict())
            history.stages.append({"stage": kind, **stage.figures, "metric": job.shared_metric()})
            log.point(kind, {"metric": history.stages[-1]["metric"]}, job.model)
            if not by_block:
                checkpoints.save(job, history, None)
    finalize(job.model)
    return history


def _may_go_by_block(job: Job, stage: Spec) -> bool:
    """For other runtimes, the checks of the whole model are worth more than resuming."""
    if job.ranks.size > 1 and "quantize" in stage:  # they share the calibration instead
        return False
    return is_for_text(stage) and is_quantizing(stage) and bool(find_stacks(job.model))
