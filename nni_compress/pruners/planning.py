"""Making the plan for one mask update, from the right stream and on all ranks alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.hook_stream import calibrate
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of, private_copy, to_device
from nni_compress.execution.precision import full_precision
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import fsdp_modules, reshard
from nni_compress.execution.tensors import TensorRef
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.pruners.binding import Binding
from nni_compress.pruners.checks import check_sharded_calibration


def agreed_plan(
    binding: Binding,
    targets: Mapping[Scope, float],
    calibration: Calibration | None,
    ranks: Ranks,
    *,
    is_stale: bool,
) -> Plan:
    """Ask the masker what to cut, and give every rank the same answer.

    Args:
        calibration: The source of the statistics. If it is None, training has provided them.
        is_stale: Whether this rank's weights are out of date, so that its plan mustn't be used.
    """
    if calibration is not None:
        check_sharded_calibration(binding.masker, binding.wrappers)
    if ranks.size == 1:
        return _plan(binding, targets, calibration, ranks)
    if fsdp_modules(binding.model):
        # No rank has room for the full plan. So each makes it from the same gathered layers and
        # the same seed, and keeps only its own shard.
        with torch.random.fork_rng():
            torch.manual_seed(ranks.first(int(torch.randint(1 << 62, ()))))
            return _plan(binding, targets, _equally_long(calibration, ranks), ranks)
    with ranks.together():
        plan = _plan(binding, targets, calibration, ranks)
    wrappers = [wrapper for scope in targets for wrapper in scope.wrappers]
    return _broadcast(plan, binding.tensors, wrappers, ranks, ranks.gather(is_stale).index(False))


def _equally_long(calibration: Calibration | None, ranks: Ranks) -> Calibration | None:
    if calibration is None:
        return None
    batches = list(calibration.read())
    if len(set(counts := ranks.gather(len(batches)))) > 1:
        raise ConfigError(
            f"the ranks have {counts} calibration batches, but a sharded model runs on all of "
            "them at once; give each rank equally many"
        )
    return calibration.with_batches(batches)


def _broadcast(
    plan: Plan,
    tensors: Mapping[str, TensorRef],
    wrappers: Sequence[Wrapper],
    ranks: Ranks,
    source: int,
) -> Plan:
    """Return the plan of rank `source` on every rank."""
    shared = Plan()
    for own, received in ((plan.masks, shared.masks), (plan.values, shared.values)):
        forms = {ref.name: (tensor.shape, tensor.dtype) for ref, tensor in own.items()}
        for name, (shape, dtype) in ranks.gather(forms)[source].items():
            ref = tensors[name]
            tensor = own.pop(ref, None)
            if tensor is None or ranks.rank != source:
                tensor = torch.empty(shape, dtype=dtype, device=ranks.device)
            received[ref] = ranks.broadcast(tensor, source).to(ref.tensor.device)
    outcomes = ranks.gather([plan.outcomes.get(wrapper) for wrapper in wrappers])[source]
    shared.outcomes = {w: outcome for w, outcome in zip(wrappers, outcomes, strict=True) if outcome}
    return shared


def _plan(
    binding: Binding, targets: Mapping[Scope, float], calibration: Calibration | None, ranks: Ranks
) -> Plan:
    model, masker = binding.model, binding.masker
    if calibration is not None and masker.statistics:
        if masker.sequential:
            return _plan_in_order(binding, targets, _from_all_ranks(calibration, ranks))
        if observed := scored(targets):
            calibrate(model, observed, masker.statistics, calibration, ranks)
            reshard(model)
    with full_precision(device_of(model)):
        return masker.planner.plan(targets, lambda wrappers, _: iter(wrappers))


def _from_all_ranks(calibration: Calibration, ranks: Ranks) -> Calibration:
    """Give each rank all ranks' batches, since a refit needs samples and not only their sums."""
    if ranks.size == 1:
        return calibration.in_memory()
    own = [private_copy(to_device(batch, torch.device("cpu"))) for batch in calibration.read()]
    return calibration.with_batches([batch for part in ranks.gather(own) for batch in part])


def _plan_in_order(
    binding: Binding, targets: Mapping[Scope, float], calibration: Calibration
) -> Plan:
    model, masker = binding.model, binding.masker

    def stream(wrappers: Sequence[Wrapper], plan: Plan | None) -> Iterator[Wrapper]:
        if not wrappers:
            return
        preview = None if plan is None else _Preview(plan)
        # The data needn't reach a layer that only reads cut channels, such as an auxiliary head.
        optional = set(wrappers) - set(binding.wrappers)
        layers = calibrate_in_order(
            model, binding.tensors, masker.statistics, calibration, wrappers, preview, optional
        )
        for wrapper in stack.enter_context(closing(layers)):
            yield wrapper
            if preview is not None:
                preview.refresh()

    # The stack ends the paused passes, also after an error.
    with full_precision(device_of(model)), ExitStack() as stack:
        return masker.planner.plan(targets, stream)


class _Preview:
    """The tensors as a growing plan would leave them, to be used as `Substitutes`.

    A tensor is computed when a pass first uses it, and is dropped at the next layer. So only the
    layers that are running are in memory twice.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.refresh()

    def refresh(self) -> None:
        """Take in what was added to the plan."""
        self._refs = {id(ref.tensor): ref for ref in (*self._plan.masks, *self._plan.values)}
        self._results: dict[int, Tensor] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._refs

    def get(self, key: int, default: Tensor) -> Tensor:
        if key in self._refs and key not in self._results:
            self._results[key] = self._plan.result(self._refs[key])
        return self._results.get(key, default)
