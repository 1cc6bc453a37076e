"""Carrying out mask updates: gather statistics, plan, and only then write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing

from torch import Tensor

from nni_compress.calibration.collector import Calibration, calibrate
from nni_compress.calibration.replay import replay
from nni_compress.maskers.base import WeightMasker
from nni_compress.maskers.plan import Plan, Scope, scored
from nni_compress.tensors import TensorRef
from nni_compress.wrapper import Wrapper


def make_plan(
    masker: WeightMasker,
    tensors: Mapping[str, TensorRef],
    targets: Mapping[Scope, float],
    calibration: Calibration | None,
) -> Plan:
    """Ask the masker what to cut. Without calibration, training has brought the statistics."""
    if calibration is None or not masker.statistics:
        return masker._plan(targets, lambda wrappers, _: iter(dict.fromkeys(wrappers)))
    if not masker.sequential:
        if observed := scored(targets):
            calibrate(masker.model, observed, masker.statistics, calibration)
        return make_plan(masker, tensors, targets, None)

    batches = Calibration(list(calibration.batches), calibration.forward)  # read more than once

    def in_order(wrappers: Sequence[Wrapper], plan: Plan) -> Iterator[Wrapper]:
        preview = _Preview(plan)
        if wrappers:
            layers = replay(masker.model, tensors, masker.statistics, batches, wrappers, preview)
            for wrapper in stack.enter_context(closing(layers)):
                yield wrapper
                preview.refresh()

    with ExitStack() as stack:  # ends the paused passes, also after an error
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
