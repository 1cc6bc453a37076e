"""The base class of all pruners.

It checks the arguments and offers the public methods. The work is done by a `Binding`, which knows
what is selected, and a `MaskUpdater`, which cuts when an update is due.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nni_compress.calibration.collector import has_data
from nni_compress.calibration.data import Calibration
from nni_compress.config import values
from nni_compress.config.entries import (
    ONESHOT_KEYS,
    ConfigList,
    Entry,
    check_entries,
    with_sparsity,
)
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import Forward, Loss, check_dummy_input
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.precision import full_precision
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import reshard
from nni_compress.layers.obstacles import refuse_quantized
from nni_compress.layers.routers import skip_masked_experts
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import scored
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners import checks, export
from nni_compress.pruners.binding import Binding, make_masker, masker_defaults
from nni_compress.pruners.mask_set import MaskSet
from nni_compress.pruners.report import PruningReport
from nni_compress.pruners.state import check_state, dump_state, restore_state
from nni_compress.pruners.updater import MaskUpdater
from nni_compress.pruners.weight_norm import fold_selected_weight_norms
from nni_compress.support.files import PathLike

if TYPE_CHECKING:
    from torch.distributed.algorithms.join import Joinable


class Pruner:
    """Decides when to cut and how much, asks its masker what, and keeps the result at zero.

    This class cuts once, to each entry's `sparsity`. A subclass overrides
    `compute_target_sparsity`, which may read `self.epoch` and `self.step`; masks are updated
    whenever the answer changes.

    Args:
        model: Pruned in place. It keeps its classes, parameters and `state_dict` keys, except
            that a selected layer under weight norm gets a plain `weight`.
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

    @entry_point()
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
        refuse_quantized(self.model, "pruning")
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
        if dummy_input is not None:
            check_dummy_input(dummy_input)
        self.epoch = self.step = 0
        self._config_list, self._dummy_input = config_list, dummy_input
        self._is_finalized = False

        arguments = masker_kwargs | dict(
            values.check(masker_args or {}, values.MAPPING, "masker_args")
        )
        self._bind(make_masker(pruning_algorithm, self.model, self, arguments), arguments)

    def compute_target_sparsity(self, config: Mapping[str, Any]) -> float:
        """Return the sparsity that the layers of one config entry should have now."""
        return self._final_sparsity(config)

    @property
    def masker(self) -> WeightMasker:
        """The masker, which decides what to cut. It can be replaced until `compress` is called."""
        return self._binding.masker

    @masker.setter
    def masker(self, masker: WeightMasker) -> None:
        if self._updater.is_started:
            raise ConfigError("the masker can't be replaced after compress(); make a new pruner")
        values.check(masker, values.instance(WeightMasker, "a WeightMasker instance"), "masker")
        previous = self._updater
        self._bind(masker, {})
        if previous.early is not None:
            previous.stop()
            self._updater.collect_early()

    @property
    def bound_model(self) -> nn.Module:
        """NNI's name for `model`."""
        return self.model

    @entry_point("pruning")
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
        updater, previous = self._updater, self._updater.calibration
        if calibration is not None:
            updater.calibration = Calibration(calibration, forward, loss, self._dummy_input)
            if isinstance(calibration, Iterator) and self._is_gradual() and self.masker.statistics:
                updater.calibration = updater.calibration.in_memory()  # later updates need it again
        elif previous is None:
            checks.check_training_gives_statistics(self.masker, scored(updater.scopes))
        try:
            updater.update()
        except BaseException:
            updater.calibration = previous
            raise
        return self._given_model

    @entry_point()
    def update_epoch(self, epoch: int) -> None:
        """Tell the pruner that an epoch begins, counting from 0."""
        self._check_not_finalized()
        if not self._updater.is_started:
            raise RuntimeError("call compress() before update_epoch()")
        previous, self.epoch = self.epoch, values.check(epoch, values.integer(0), "epoch")
        try:
            self._updater.update()
        except BaseException:
            self.epoch = previous
            raise

    def joinable(self) -> Joinable:
        """For ranks with different numbers of batches: `with Join([ddp, pruner.joinable()])`."""
        from nni_compress.pruners.joining import JoinablePruner

        return JoinablePruner(self._updater.watcher)

    def get_modules_wrapper(self) -> list[Wrapper]:
        """Return a wrapper for each pruned tensor, in the model's order."""
        return list(self._binding.wrappers)

    def wrapper(self, name: str) -> Wrapper:
        """Return the wrapper for a module's name, or for a tensor's if the module has several."""
        return self._binding.find_wrapper(name)

    @entry_point()
    def calc_mask(self, wrapper_or_module: Wrapper | nn.Module) -> dict[str, Any] | None:
        """Return the masks that the masker would give one layer now, without applying them.

        The result is None if the masker isn't ready, as when it has no statistics yet.
        """
        for wrapper in self._binding.wrappers:
            if wrapper_or_module is wrapper or wrapper_or_module is wrapper.module:
                if not has_data(wrapper.statistics, self.masker.statistics):
                    return None
                target = self._updater.target(wrapper.config)
                with full_precision(wrapper.ref.tensor.device):
                    return self._binding.ask_masker(wrapper, target)  # type: ignore[no-any-return]
        raise ConfigError(f"this pruner doesn't prune {wrapper_or_module!r:.80}")

    @property
    def masks(self) -> dict[str, Tensor]:
        """A copy of the mask of each selected or cut tensor, by name. True means kept."""
        reshard(self.model)
        return self._updater.masks.copies({w.ref: w.tensor_fqn for w in self._binding.wrappers})

    def report(self) -> PruningReport:
        """Report for each layer the sparsity asked, the sparsity reached, and why they differ."""
        return self._updater.report()

    def apply_masks(self, model: nn.Module | None = None) -> None:
        """Zero the cut weights again after changing them by hand, or in a copy such as an EMA."""
        reshard(self.model if model is None else model)
        if model is None:
            self._updater.masks.apply()
        else:
            export.zero_in_copy(model, self.masks)
            skip_masked_experts(model)

    def state_dict(self) -> dict[str, Any]:
        """Return the masks, progress and statistics, as tensors and plain data, but no weights."""
        return dump_state(self._updater)

    @entry_point()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was called. Load the weights before this or after it."""
        self._check_not_finalized()
        reshard(self.model)
        check_state(state, self.state_dict(), self._binding.tensors)
        restore_state(self._updater, state)

    def export_model(
        self,
        model_path: PathLike,
        mask_path: PathLike | None = None,
        onnx_path: PathLike | None = None,
        input_shape: Sequence[int] | None = None,
        device: Any = None,
        dummy_input: Any = None,
    ) -> None:
        """Write a plain `state_dict`, and optionally the masks in NNI's format and an ONNX file.

        ONNX needs `dummy_input`, `input_shape`, or the `dummy_input` that the pruner was given.
        It is always exported on the CPU, so `device` has no effect.
        """
        if dummy_input is None and input_shape is not None:
            dummy_input = torch.zeros(tuple(input_shape), dtype=next(self.model.parameters()).dtype)
        example = self._dummy_input if dummy_input is None else dummy_input
        self._updater.warn_if_unfinished()
        paths = model_path, mask_path, onnx_path
        export.write_files(self.model, self.masks, paths, example, self._ranks)

    def finalize(
        self,
        params_to_keep: Collection[str] = (),
        params_to_keep_per_layer: Mapping[str, Collection[str]] | None = None,
    ) -> nn.Module:
        """End pruning, and return the model. The zeros stay, and every hook is removed.

        Args:
            params_to_keep: Config keys whose values to leave in each `module.sparse_params`.
            params_to_keep_per_layer: More such keys, by layer name.
        """
        kept = export.config_values(self._binding, params_to_keep, params_to_keep_per_layer or {})
        if not self._is_finalized:
            self._updater.warn_if_unfinished()
        self._updater.stop()
        self._is_finalized = True
        self._end_preparation()
        for wrapper, config in kept.items():
            vars(wrapper.module).setdefault("sparse_params", {}).update(config)
        return self._given_model

    def _wrap_model(self) -> None:
        """Do nothing. NNI's scripts call this and `_unwrap_model`, but here nothing is wrapped."""

    _unwrap_model = _wrap_model

    def _bind(self, masker: WeightMasker, arguments: Mapping[str, Any]) -> None:
        """Check the config against this masker, and resolve it against the model."""
        defaults = masker_defaults(masker, arguments)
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
        masks = MaskSet()
        bind = partial(
            Binding,
            masker=masker,
            entries=entries,
            dummy_input=self._dummy_input,
            mask_of=masks.mask_of,
        )
        if (
            self._given_model is self.model
        ):  # a wrapper such as DDP would miss what the fold removes
            fold_selected_weight_norms(self.model, bind)
        self._binding = bind(self.model)
        self._updater = self._make_updater(
            self,
            self._binding,
            masks,
            self._ranks,
            final_sparsity=self._final_sparsity,
            on_start=self._end_preparation,
        )

    def _is_gradual(self) -> bool:
        return type(self).compute_target_sparsity is not Pruner.compute_target_sparsity

    def _check_not_finalized(self) -> None:
        if self._is_finalized:
            raise RuntimeError("this pruner was finalized; make a new one to prune further")

    # The built-in subclasses override these.

    def _complete_entry(self, entry: Entry, masker: WeightMasker) -> Entry:
        """Check a pruning entry as a whole, and fill in its defaults."""
        is_needed = masker.planner.takes_sparsity and "sparsity" in self.config_keys
        return with_sparsity(entry, "sparsity") if is_needed else entry

    def _final_sparsity(self, config: Mapping[str, Any]) -> float:
        return float(config.get("sparsity", 0.0))

    def _make_updater(self, *args: Any, **kwargs: Any) -> MaskUpdater:
        return MaskUpdater(*args, **kwargs)

    def _end_preparation(self) -> None:
        """Stop whatever the pruner does before its first cut."""
