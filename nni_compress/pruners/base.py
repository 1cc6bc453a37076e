"""The life of a pruner: set up, start, update masks when they fall due, finalize."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nni_compress.calibration.data import Calibration
from nni_compress.config import values
from nni_compress.config.entries import (
    ONESHOT_KEYS,
    ConfigList,
    Entry,
    check_entries,
    with_sparsity,
)
from nni_compress.config.resolve import resolve
from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution import steps
from nni_compress.execution.batches import Forward, Loss, check_dummy_input
from nni_compress.execution.models import unwrap
from nni_compress.execution.precision import full_precision
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import reshard
from nni_compress.execution.tensors import index_tensors
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners import binding, checks, export
from nni_compress.pruners.coupling import coupled_groups
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.pruners.planning import agreed_plan
from nni_compress.pruners.report import PruningReport, report_layer, skipped_layers
from nni_compress.pruners.state import Progress, check_state, dump_state
from nni_compress.pruners.watcher import TrainingWatcher
from nni_compress.support.files import PathLike
from nni_compress.support.interrupts import uninterrupted

if TYPE_CHECKING:
    from torch.distributed.algorithms.join import Joinable


class Pruner:
    """Decides when to cut and how much, asks its masker what, and keeps the result at zero.

    This class cuts once, to each entry's `sparsity`. A subclass overrides
    `compute_target_sparsity`, which may read `self.epoch` and `self.step`; masks are updated
    whenever the answer changes.

    Args:
        model: Pruned in place. It keeps its classes, parameters and `state_dict` keys.
        config_list: Which layers to prune, and how much.
        optimizer: The one whose steps are counted. Masks hold under any other, too.
        pruning_algorithm: A masker's name or class, or a `BasePruningMethod` subclass.
        dummy_input: An example input. With it, a filter masker cuts coupled channels together.
        dependency_aware: NNI's name for that; it requires `dummy_input`.
        global_sort: Rank all layers of a config entry together.
        round_to: Round the number of kept channels up to a multiple of this.
        seed: For random maskers.
        statistics_batch_num: From how many optimizer steps statistics are taken, if `compress`
            gets no calibration batches.
        process_group: The ranks that share statistics and masks: None for all, False for none.
        masker_args: Arguments for the masker, whatever their names.
        **masker_kwargs: More arguments for the masker.

    Attributes:
        config_keys: Schemas for the keys that an entry may have, besides selectors, patterns
            and the masker's own.
        epoch: The latest value given to `update_epoch`.
        step: The number of optimizer steps since `compress`.
    """

    config_keys: ClassVar[Mapping[str, Any]] = ONESHOT_KEYS

    def __init__(
        self,
        model: nn.Module,
        config_list: ConfigList,
        optimizer: Optimizer | None = None,
        *,
        pruning_algorithm: str | type = "level",
        dummy_input: Any = None,
        dependency_aware: bool = False,
        global_sort: bool = False,
        round_to: int = 1,
        seed: int = 0,
        statistics_batch_num: int = 1,
        process_group: Any = None,
        masker_args: Mapping[str, Any] | None = None,
        **masker_kwargs: Any,
    ) -> None:
        self.model, self._given_model, self._ranks = unwrap(model), model, Ranks(process_group)
        checks.check_sharding(model, self._ranks)
        reshard(model)
        self.optimizer = checks.checked_optimizer(optimizer, model)
        self.global_sort: bool = values.check(global_sort, values.FLAG, "global_sort")
        self.round_to: int = values.check(round_to, values.integer(1), "round_to")
        self.seed: int = values.check(seed, values.SEED, "seed")
        self.statistics_batch_num: int = values.check(
            statistics_batch_num, values.integer(1), "statistics_batch_num"
        )
        if dependency_aware and dummy_input is None:
            raise ConfigError("dependency_aware=True needs a dummy_input to trace the model with")
        if type(self).calc_mask is not Pruner.calc_mask:
            raise ConfigError(
                f"{type(self).__name__} overrides calc_mask, but only a masker's is used; move it "
                "to a WeightMasker subclass, and pass that as pruning_algorithm"
            )
        self.epoch = self.step = 0
        if dummy_input is not None:
            check_dummy_input(dummy_input)
        self._dummy_input = dummy_input
        self._config_list = config_list
        self._tensors = index_tensors(self.model)
        self._masks = MaskSet(self)
        self._calibration: Calibration | None = None
        self._is_started = self._is_finalized = False
        self._wrappers: list[Wrapper] = []

        arguments = masker_kwargs | dict(
            values.check(masker_args or {}, values.MAPPING, "masker_args")
        )
        self._bind(binding.make_masker(pruning_algorithm, self.model, self, arguments), arguments)

    # What a subclass says

    def compute_target_sparsity(self, config: Mapping[str, Any]) -> float:
        """The sparsity that the layers of one config entry should have now."""
        return self._final_sparsity(config)

    def _final_sparsity(self, config: Mapping[str, Any]) -> float:
        return float(config.get("sparsity", 0.0))

    def _complete_entry(self, entry: Entry, masker: WeightMasker) -> Entry:
        """Check a pruning entry as a whole, and fill in its defaults."""
        is_needed = masker._takes_sparsity and "sparsity" in self.config_keys
        return with_sparsity(entry, "sparsity") if is_needed else entry

    def _update_time(self, config: Mapping[str, Any]) -> int:
        """A number that changes when masks are due although the target is the same."""
        return 0

    # Setting up

    @property
    def masker(self) -> WeightMasker:
        """What decides what to cut. It can be replaced until `compress` is called."""
        return self._masker

    @masker.setter
    def masker(self, masker: WeightMasker) -> None:
        if self._is_started:
            raise ConfigError("the masker can't be replaced after compress(); make a new pruner")
        values.check(masker, values.instance(WeightMasker, "a WeightMasker instance"), "masker")
        self._bind(masker, {})

    def _bind(self, masker: WeightMasker, arguments: Mapping[str, Any]) -> None:
        defaults = binding.masker_defaults(masker, arguments)
        entries = check_entries(
            self._config_list,
            {**self.config_keys, **masker.config_keys},
            lambda entry: self._complete_entry(defaults | entry, masker),
        )
        checks.check_combination(
            masker,
            entries,
            global_sort=self.global_sort,
            round_to=self.round_to,
            is_gradual=self._is_gradual(),
            has_example=self._dummy_input is not None,
        )
        selection = resolve(self.model, self._tensors, entries, masker._default_kinds)
        wrappers = binding.make_wrappers(selection, self._tensors, self._masks.mask_of)
        checks.check_layers(masker, wrappers)
        if self._dummy_input is None:
            checks.warn_of_last_layer(masker, wrappers)
        self._groups = coupled_groups(masker, self._dummy_input, self._tensors, selection.excluded)
        self._masker, self._wrappers, self._excluded = masker, wrappers, selection.excluded
        self._scopes = self._make_scopes(wrappers)
        # Statistics may also be needed of layers that aren't selected.
        self._progress = dict.fromkeys([*wrappers, *scored(self._scopes)], Progress())
        self._watcher = TrainingWatcher(
            self.model, wrappers, masker.statistics, self.optimizer, self._ranks, self._after_step
        )

    def _make_scopes(self, wrappers: Sequence[Wrapper]) -> list[Scope]:
        return binding.make_scopes(
            self._masker, wrappers, self._tensors, self._groups, global_sort=self.global_sort
        )

    # Pruning

    def compress(
        self,
        calibration: Iterable[Any] | None = None,
        *,
        forward: Forward | None = None,
        loss: Loss | None = None,
    ) -> nn.Module:
        """Start pruning, and return the same model.

        Args:
            calibration: Batches for a masker that needs statistics. All of them are read, now
                and at each later update. Without them, statistics come from the next
                `statistics_batch_num` optimizer steps, and the cut follows those.
            forward: `forward(model, batch)` runs one batch and returns the outputs.
            loss: `loss(outputs, batch)`, for a masker that needs gradients. Without it,
                `outputs.loss` is used.
        """
        self._check_not_finalized()
        previous = self._calibration
        if calibration is not None:
            self._calibration = Calibration(calibration, forward, loss, self._dummy_input)
            if isinstance(calibration, Iterator) and self._is_gradual() and self._masker.statistics:
                self._calibration = self._calibration.in_memory()
        elif self._calibration is None:
            checks.check_training_gives_statistics(self._masker, scored(self._scopes))
        try:
            self._update_masks()
        except BaseException:
            self._calibration = previous
            raise
        return self._given_model

    def update_epoch(self, epoch: int) -> None:
        """Call at the start of each epoch, counting from 0."""
        self._check_not_finalized()
        if not self._is_started:
            raise RuntimeError("call compress() before update_epoch()")
        previous, self.epoch = self.epoch, values.check(epoch, values.integer(0), "epoch")
        try:
            self._update_masks()
        except BaseException:
            self.epoch = previous
            raise

    def joinable(self) -> Joinable:
        """For ranks with different numbers of batches: `with Join([ddp, pruner.joinable()])`."""
        from nni_compress.pruners.joining import JoinablePruner

        return JoinablePruner(self._watcher)

    def _after_step(self) -> None:
        self.step += 1
        self._update_masks()

    def _update_masks(self) -> None:
        """Carry out every update that is due and has its statistics. An error changes nothing."""
        due = self._due_scopes()
        needy = scored(due) if self._masker.statistics else []
        if needy and self._calibration is not None:
            self._watcher.stream.stop(needy)
        elif needy:
            due = [scope for scope in due if self._has_statistics(scope)]
        updates = {scope: self._update_of(scope) for scope in due}
        plan = self._plan(updates) if updates else Plan()

        self._start()
        with uninterrupted() if plan.outcomes else nullcontext():
            if plan.outcomes:
                self._write(plan)
            for scope, update in updates.items():
                if scope.wrappers[0] in plan.outcomes:
                    self._watcher.stream.stop(scope.scored)
                    for wrapper in scope.wrappers:
                        self._progress[wrapper] = Progress(update, plan.outcomes[wrapper])
        if needy and self._calibration is None:
            self._watcher.start(scored(self._due_scopes()))

    def _plan(self, updates: Mapping[Scope, tuple[float, int]]) -> Plan:
        if self._calibration is not None:
            checks.check_sharded_calibration(self._masker, self._wrappers)
        reshard(self.model)
        self._masks.apply(only_enforced=True)  # maskers should see zeros where masks say so
        targets = {scope: sparsity for scope, (sparsity, _) in updates.items()}
        return agreed_plan(
            self._masker,
            self._tensors,
            targets,
            self._calibration,
            self._ranks,
            is_stale=self._watcher.is_following,
        )

    def _write(self, plan: Plan) -> None:
        self._masks.write(plan)

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._masks.take_over(wrapper.ref for wrapper in self._wrappers)
            steps.listen(self._watcher)

    def _target(self, config: Mapping[str, Any]) -> float:
        name = f"the target sparsity at epoch {self.epoch}, step {self.step}"
        return float(values.check(self.compute_target_sparsity(config), values.SHARE, name=name))

    def _update_of(self, scope: Scope) -> tuple[float, int]:
        """The update that a scope should have had by now. The smallest sparsity asked wins."""
        configs = {id(wrapper.config): wrapper.config for wrapper in scope.wrappers}.values()
        target = min(map(self._target, configs))
        if not self._masker._takes_sparsity:
            return target, 1  # due once, even at a target of 0
        return target, max(map(self._update_time, configs)) if target else 0

    def _due_scopes(self) -> list[Scope]:
        return [
            scope
            for scope in self._scopes
            if self._update_of(scope) != self._progress[scope.wrappers[0]].update
        ]

    def _has_statistics(self, scope: Scope) -> bool:
        counts = (self._watcher.batches(wrapper) or 0 for wrapper in scope.scored)
        return all(count >= self.statistics_batch_num for count in counts)

    def _is_gradual(self) -> bool:
        return type(self).compute_target_sparsity is not Pruner.compute_target_sparsity

    # Looking

    def get_modules_wrapper(self) -> list[Wrapper]:
        """One wrapper for each pruned tensor, in the model's order."""
        return list(self._wrappers)

    def wrapper(self, name: str) -> Wrapper:
        """The wrapper for a module's name, or for a tensor's where a module has several."""
        return binding.find_wrapper(name, self._wrappers, self._tensors)

    def calc_mask(self, wrapper_or_module: Wrapper | nn.Module) -> dict[str, Any] | None:
        """The masker's answer for one layer by itself, at its target now. It changes nothing.

        None means that the masker isn't ready, as when it has no statistics yet.
        """
        for index, wrapper in enumerate(self._wrappers):
            if wrapper_or_module is wrapper or wrapper_or_module is wrapper.module:
                sums = [wrapper.statistics.get(name) for name in self._masker.statistics]
                if not all(statistic and statistic.state_dict() for statistic in sums):
                    return None
                target = self._target(wrapper.config)
                with full_precision(wrapper.ref.tensor.device):
                    return binding.ask_masker(self._masker, wrapper, index, target)  # type: ignore[no-any-return]
        raise ConfigError(f"this pruner doesn't prune {wrapper_or_module!r:.80}")

    @property
    def masks(self) -> dict[str, Tensor]:
        """A copy of the mask of every tensor touched, by name; True means kept."""
        reshard(self.model)
        return self._masks.copies({wrapper.ref: wrapper.tensor_fqn for wrapper in self._wrappers})

    def report(self) -> PruningReport:
        """For each layer: the sparsity asked, the sparsity reached, and why they differ."""
        unfinished = self._unfinished()
        shared = {w: self._update_of(scope)[0] for scope in self._scopes for w in scope.wrappers}
        rows = []
        for wrapper in self._wrappers:
            asked = self._target(wrapper.config)
            notes = [unfinished[wrapper]] if wrapper in unfinished else []
            if shared.get(wrapper, asked) < asked:
                notes.append(f"coupled to a layer with a target of {shared[wrapper]:.1%}")
            rows.append(
                report_layer(self.model, wrapper, asked, self._progress[wrapper].outcome, notes)
            )
        return PruningReport(tuple(rows), skipped_layers(self.model, self._wrappers))

    def _unfinished(self) -> dict[Wrapper, str]:
        """The layers whose masks aren't final, each with the reason."""
        reasons, due = {}, self._due_scopes()
        for scope in self._scopes:
            final = min(self._final_sparsity(wrapper.config) for wrapper in scope.wrappers)
            if not self._is_started:
                reason = "compress() wasn't called"
            elif scope in due and self._masker.statistics:
                reason = (
                    f"still waiting for statistics from {self.statistics_batch_num} optimizer "
                    "step(s), or from calibration batches given to compress()"
                )
            elif scope in due:
                reason = "the masker wasn't ready"
            elif self._update_of(scope)[0] < final:
                reason = f"the schedule goes on to {final:.1%}"
            else:
                continue
            reasons.update(dict.fromkeys(scope.wrappers, reason))
        return reasons

    def _warn_if_unfinished(self) -> None:
        if unfinished := self._unfinished():
            warn(
                f"pruning of {listing(wrapper.label for wrapper in unfinished)} is unfinished: "
                f"{next(iter(unfinished.values()))}; the sparsity reached is "
                f"{self.report().sparsity:.1%}"
            )

    # Saving and ending

    def apply_masks(self, model: nn.Module | None = None) -> None:
        """Zero the cut weights again, after changing them by hand, or in a copy such as an EMA."""
        reshard(self.model if model is None else model)
        if model is None:
            self._masks.apply()
        else:
            export.zero_in_copy(model, self.masks)

    def state_dict(self) -> dict[str, Any]:
        """Masks, progress and statistics, as tensors and plain data. Weights aren't in it."""
        header = {"masker": type(self._masker).__name__, "started": self._is_started}
        clock = {"epoch": self.epoch, "step": self.step}
        return dump_state(header | clock, self._masks, self._progress, self._watcher)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was called, before or after the weights are loaded."""
        self._check_not_finalized()
        reshard(self.model)
        check_state(state, self.state_dict(), list(self._progress), self._tensors)
        layers = {wrapper: state["layers"][wrapper.tensor_fqn] for wrapper in self._progress}
        progress = {wrapper: Progress.from_dict(layer) for wrapper, layer in layers.items()}

        self._progress, self.epoch, self.step = progress, state["epoch"], state["step"]
        if state["started"]:
            self._start()
        self._masks.restore(
            {self._tensors[name]: mask for name, mask in state["masks"].items()},
            {self._tensors[name] for name in state["regrowing"]},
        )
        self._watcher.restore(layers, state["has_seen_data"])

    def export_model(
        self,
        model_path: PathLike,
        mask_path: PathLike | None = None,
        onnx_path: PathLike | None = None,
        input_shape: Sequence[int] | None = None,
        device: Any = None,
        dummy_input: Any = None,
    ) -> None:
        """Write a plain `state_dict`; optionally also the masks in NNI's format, and ONNX.

        ONNX needs `dummy_input`, `input_shape`, or the `dummy_input` that the pruner was given.
        It is always exported on the CPU, so `device` has no effect.
        """
        if dummy_input is None and input_shape is not None:
            dummy_input = torch.zeros(tuple(input_shape), dtype=next(self.model.parameters()).dtype)
        example = self._dummy_input if dummy_input is None else dummy_input
        self._warn_if_unfinished()
        paths = model_path, mask_path, onnx_path
        export.write_files(self.model, self.masks, paths, example, self._ranks)

    def finalize(
        self,
        params_to_keep: Collection[str] = (),
        params_to_keep_per_layer: Mapping[str, Collection[str]] | None = None,
    ) -> nn.Module:
        """End pruning, and return the model: the zeros stay, and every hook goes.

        Args:
            params_to_keep: Config keys whose values to leave in each `module.sparse_params`.
            params_to_keep_per_layer: More such keys, by layer name.
        """
        kept = export.config_values(
            self._wrappers, self._tensors, params_to_keep, params_to_keep_per_layer or {}
        )
        if not self._is_finalized:
            self._warn_if_unfinished()
        reshard(self.model)
        self._masks.release()
        self._stop()
        for wrapper, config in kept.items():
            vars(wrapper.module).setdefault("sparse_params", {}).update(config)
        return self._given_model

    def _stop(self) -> None:
        self._is_finalized, self._calibration = True, None
        self._watcher.stream.stop(self._progress)
        steps.unlisten(self._watcher)

    def _forget_lost_layers(self) -> None:
        """Stop updating the tensors that another pruner took over, or that were finalized."""
        lost = [wrapper for wrapper in self._wrappers if not self._masks.owns(wrapper.ref)]
        self._scopes = self._make_scopes([w for w in self._wrappers if w not in lost])
        self._watcher.stream.stop(self._progress.keys() - scored(self._scopes))
        if not self._scopes:
            steps.unlisten(self._watcher)

    def _check_not_finalized(self) -> None:
        if self._is_finalized:
            raise RuntimeError("this pruner was finalized; make a new one to prune further")
