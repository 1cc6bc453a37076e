"""Stages that consist of one function call. Rank 0 broadcasts the resulting model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from torch import nn

from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of
from nni_compress.execution.models import clean_copy, structural_copy
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.tensors import index_tensors
from nni_compress.experiment.job import Job
from nni_compress.experiment.reading import user_code
from nni_compress.experiment.reading.sections import Spec
from nni_compress.experiment.stages.base import Stage
from nni_compress.experiment.stages.log import RunLog
from nni_compress.formats.save import dense_size
from nni_compress.maskers.registry import find_masker
from nni_compress.offloaded.pruning import prune_by_block
from nni_compress.pruners.mask_set import finalize, held_masks, hold_zeros
from nni_compress.quantizers.quantize import quantize
from nni_compress.quantizers.targets import check_config, find_targets
from nni_compress.rounders.base import find_rounder
from nni_compress.runtimes import Runtime, find_runtime
from nni_compress.search.auto import auto_compress
from nni_compress.search.filling.choice import FormatChoice
from nni_compress.search.goal import check_goal
from nni_compress.search.methods.space import filter_space, weight_space
from nni_compress.search.methods.uniform import require_config
from nni_compress.search.report import AutoReport, AutoResult, Contribution
from nni_compress.sparse.compile import compile_sparse
from nni_compress.surgery.edits import Surgery, weight_folds
from nni_compress.surgery.report import Result
from nni_compress.surgery.shrink import shrink
from nni_compress.training.recover import recover

_Result = Result[nn.Module, Any]
_FIDELITY_BATCHES = 16  # they are all held on the model's device at once


class _SingleCallStage(Stage):
    compresses = True
    is_shared = False  # whether all ranks make the call, and not just rank 0

    @abstractmethod
    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        """Return the new model. The model that is passed in has had its masks removed."""

    def _also_masked(self) -> list[str]:
        """Return the names of further tensors whose zeros must be kept after this stage."""
        return []

    def run(self, log: RunLog) -> Iterator[None]:
        job, ranks = self.job, self.job.ranks
        if self.compresses:
            job.keep_dense()
        masked, device = [*held_masks(job.model), *self._also_masked()], device_of(job.model)
        if self.is_shared:
            model = self._apply(finalize(job.model), log)
        else:
            with ranks.together():
                model = self._apply(finalize(job.model), log) if ranks.rank == 0 else job.model
        job.model = ranks.first(clean_copy(model).cpu()).to(device) if ranks.size > 1 else model
        # Mask the remaining zeros again, so that later training doesn't fill them in.
        hold_zeros(job.model, index_tensors(job.model).keys() & set(masked))
        yield from ()

    def _text_options(self) -> Spec:
        """Return the arguments with which a language model adds text of its own to the data."""
        job, runs_text = self.job, self._runtime().runs_text
        if job.data.own_text is not None:
            return {"tokenizer": job.processor if runs_text else None, "own_text": 0}
        return {"tokenizer": job.processor} if runs_text or self.settings.get("own_text") else {}

    def _runtime(self) -> Runtime:
        return find_runtime(self.settings.get("runtime", "torch"))

    def _calibration(self) -> list[Any]:
        return self.job.data.sample(self.settings["calibration"], self.job.seed)

    def _lossy(self, function: Callable[..., Any], model: nn.Module, **options: Any) -> Any:
        """Call a function that reports a fidelity. That is never measured on the test split."""
        job = self.job
        options = {key: value for key, value in options.items() if key != "calibration"}
        options["validation"] = job.data.validation_sample(_FIDELITY_BATCHES)
        return function(
            model, job.inputs, self._calibration(), forward=job.task.named_outputs, **options
        )


class ShrinkStage(_SingleCallStage):
    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        result = shrink(model, self.job.dummy_input, **self.settings)
        self.record(result.report, log)
        return result.model


class AutoStage(_SingleCallStage):
    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, settings)
        if "max_drop" in settings and job.data.validation is None:
            raise ConfigError(
                "'max_drop' is judged on validation data; set data.validation", path=("max_drop",)
            )
        if settings.get("uniform"):
            require_config(job.model)
        ready = self._runtime().prepared(job.model, job.processor)
        self._goal = goal = check_goal(settings)
        methods = goal.methods
        self._is_unstructured = "sparsity" in methods and "quantize" not in methods
        if goal.fills and methods == ["quantize"]:
            if "config_list" not in settings:
                choice, whole = (
                    FormatChoice(ready, self._runtime(), [], job.processor),
                    dense_size(job.model),
                )
                choice.require(goal.size or goal.budgets["bytes"] * whole, whole, may_prune=False)
            return
        if is_offloaded(job.model):
            return
        entries = settings.get("config_list")
        if self._is_unstructured:
            space = weight_space(job.model, entries)
        else:
            space = filter_space(job.model, job.dummy_input, entries)
        self._selected = [
            wrapper.tensor_fqn for dimension in space.free for wrapper in dimension.wrappers
        ]

    def _also_masked(self) -> list[str]:
        return self._selected if self._is_unstructured else []

    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        job, goal = self.job, self.settings | self._text_options() | {"folder": self.job.scratch}
        if "max_drop" in goal:
            goal |= {"evaluator": job.metric, "higher_is_better": job.task.higher_is_better}
        log.say("auto: measuring what each layer can spare, and refitting")
        result: AutoResult[nn.Module] = self._lossy(auto_compress, model, **goal)
        self.figures |= {"config_list": result.config_list} | _tradeoff(result.report)
        self.record(result.report, log, result.report.pinned)
        return result.model


def _tradeoff(report: AutoReport) -> Spec:
    """Return what the report says of each method and of other budgets, as plain data."""

    def row(each: Contribution) -> Spec:
        return {"name": each.name, "costs": dict(each.costs), "fidelity": each.fidelity.value}

    return {
        "reached": dict(report.reached),
        "contributions": list(map(row, report.contributions)),
        "plain_int8": report.plain_int8 and row(report.plain_int8),
        "neighbours": list(map(asdict, report.neighbours)),
    }


class QuantizeStage(_SingleCallStage):
    is_shared = True

    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, settings)
        algorithm = settings.get("algorithm", "auto")
        if ":" in algorithm:
            self.settings = settings | {"algorithm": user_code.import_attribute(algorithm)}
        if algorithm != "auto":
            find_rounder(self.settings["algorithm"])
        entries = check_config(settings.get("config_list"))
        runtime = self._runtime()
        model = runtime.prepared(job.model, job.processor)
        if not is_offloaded(model):
            folded = Surgery(weight_folds(model)).apply(structural_copy(model))
            find_targets(folded, entries, runtime=runtime)

    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        options = self.settings | self._text_options() | {"process_group": self.job.ranks.group}
        if options.get("activations") == "float":  # in YAML, an empty value means the default
            options["activations"] = None
        result: _Result = self._lossy(quantize, model, folder=self.job.scratch, **options)
        self.record(result.report, log)
        return result.model


class BlockPruneStage(_SingleCallStage):
    """What `prune` is for an offloaded model."""

    def __init__(self, job: Job, settings: Spec) -> None:
        super().__init__(job, {"calibration": 8} | settings)
        name = settings.get("pruning_algorithm", "level")
        self._masker = find_masker(user_code.import_attribute(name) if ":" in name else name)

    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        options = {"config_list": self.settings["config_list"], "pruning_algorithm": self._masker}
        result: _Result = self._lossy(prune_by_block, model, folder=self.job.scratch, **options)
        self.record(result.report, log)
        return result.model


class RecoverStage(_SingleCallStage):
    compresses = False

    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        steps, dense = self.settings["steps"], self.job.dense
        teacher = (clean_copy(model) if dense is None else dense) if steps else None
        forward = self.job.task.named_outputs
        recover(model, self._calibration(), teacher=teacher, steps=steps, forward=forward)
        log.say(f"recover  metric {self.job.metric(model):.4f}\n")
        return model


class SparseStage(_SingleCallStage):
    def _apply(self, model: nn.Module, log: RunLog) -> nn.Module:
        result = compile_sparse(model, self.job.inputs)
        notes = {row.name: f"runs dense: {row.note}" for row in result.report if row.note}
        self.record(result.report, log, notes)
        return result.model
