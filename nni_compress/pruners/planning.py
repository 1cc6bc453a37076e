"""Carrying out mask updates: gather statistics, plan, and only then write."""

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
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.maskers.wrapper import Wrapper


def agreed_plan(
    masker: WeightMasker,
    tensors: Mapping[str, TensorRef],
    targets: Mapping[Scope, float],
    calibration: Calibration | None,
    ranks: Ranks,
    *,
    is_stale: bool,
) -> Plan:
    """Ask the masker what to cut, and give every rank the same answer.

    Args:
        calibration: Without it, training has brought the statistics.
        is_stale: Whether this rank's weights are behind, so that its plan mustn't be the one.
    """
    if ranks.size == 1:
        return _plan(masker, tensors, targets, calibration, ranks)
    if fsdp_modules(masker.model):
        # No rank has room for the whole plan, so each makes it, from the same gathered layers.
        with torch.random.fork_rng():
            torch.manual_seed(ranks.first(int(torch.randint(1 << 62, ()))))
            return _plan(masker, tensors, targets, _in_step(calibration, ranks), ranks)
    with ranks.together():
        plan = _plan(masker, tensors, targets, calibration, ranks)
    wrappers = [wrapper for scope in targets for wrapper in scope.wrappers]
    return _broadcast(plan, tensors, wrappers, ranks, ranks.gather(is_stale).index(False))


def _in_step(calibration: Calibration | None, ranks: Ranks) -> Calibration | None:
    if calibration is None:
        return None
    batches = list(calibration.batches)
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
    masker: WeightMasker,
    tensors: Mapping[str, TensorRef],
    targets: Mapping[Scope, float],
    calibration: Calibration | None,
    ranks: Ranks,
) -> Plan:
    if calibration is None or not masker.statistics:
        with full_precision(device_of(masker.model)):
            return masker._plan(targets, lambda wrappers, _: iter(dict.fromkeys(wrappers)))
    if not masker.sequential:
        if observed := scored(targets):
            calibrate(masker.model, observed, masker.statistics, calibration, ranks)
            reshard(masker.model)
        return _plan(masker, tensors, targets, None, ranks)

    # They are read more than once, and a refit needs samples as well as sums: all get them all.
    own = list(calibration.batches)
    if ranks.size > 1:
        parts = ranks.gather([private_copy(to_device(batch, torch.device("cpu"))) for batch in own])
        own = [batch for part in parts for batch in part]
    calibration = calibration.with_batches(own)

    def in_order(wrappers: Sequence[Wrapper], plan: Plan | None) -> Iterator[Wrapper]:
        preview = None if plan is None else _Preview(plan)
        if wrappers:
            # A layer that only reads a cut, like an auxiliary head, needn't be reached.
            unselected = set(wrappers) - set(masker.pruner.get_modules_wrapper())
            layers = calibrate_in_order(
                masker.model, tensors, masker.statistics, calibration, wrappers, preview, unselected
            )
            for wrapper in stack.enter_context(closing(layers)):
                yield wrapper
                if preview is not None:
                    preview.refresh()

    # The stack ends the paused passes, also after an error.
    with full_precision(device_of(masker.model)), ExitStack() as stack:
        return masker._plan(targets, in_order)


class _Preview(dict[int, Tensor]):
    """What a growing plan makes of each tensor, by the tensor's id."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sources: dict[TensorRef, tuple[Tensor | None, Tensor | None]] = {}
        self.refresh()

    def refresh(self) -> None:
        plan = self._plan
        for ref in plan.masks.keys() | plan.values.keys():
            value, mask = self._sources.get(ref, (None, None))
            if value is not plan.values.get(ref) or mask is not plan.masks.get(ref):
                self[id(ref.tensor)] = result = plan.result(ref)
                if ref in plan.values:
                    plan.values[ref] = result  # one copy serves both
                self._sources[ref] = plan.values.get(ref), plan.masks.get(ref)
