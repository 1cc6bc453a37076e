"""What the methods that a pruner applies have in common, and `sparsity`, which zeroes weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from torch import nn

from nni_compress.config.entries import Entry
from nni_compress.execution.models import unshare
from nni_compress.layers.blocks import is_inside
from nni_compress.offloaded.pruning import prune_by_block
from nni_compress.pruners.oneshot import OneshotPruner
from nni_compress.search.methods.base import (
    Advisor,
    Bundle,
    Curves,
    Cuts,
    ErrorCurve,
    Method,
    SearchDimension,
    Subject,
    Work,
)
from nni_compress.search.methods.curves import UNREACHED, CurveMeter, evenly_spread
from nni_compress.search.methods.dimensions import PrunedDimension, WeightDimension
from nni_compress.search.methods.error_meter import ErrorMeter
from nni_compress.search.methods.space import SearchSpace, weight_space

_DRAFT_ALGORITHMS = {"refit": "level", "refit_filter": "l1"}
_TRIALS_AT_ONCE = 4  # then the cuts are chosen again


class PruningMethod(Method):
    """A draft is pruned by magnitude, and the real model is refitted."""

    def __init__(self, subject: Subject, space: SearchSpace) -> None:
        super().__init__(subject)
        self.space, self.pins = space, space.pins
        self._bundles: list[Bundle] | None = None
        for dimension in list(space.free) if subject.on_disk is not None else ():
            names = [ref.name for ref, _, _ in dimension.axes()]
            if not any(all(is_inside(n, [block]) for n in names) for block in subject.blocks):
                space.pin(dimension, "a model on disk is cut only inside each of its blocks")

    def bundles(self) -> list[Bundle]:
        if self._bundles is None:
            return [Bundle([dimension]) for dimension in self.space.free]
        free: set[SearchDimension] = set(self.space.free)  # the data may not have reached them all
        return [bundle for bundle in self._bundles if free.issuperset(bundle.dimensions)]

    def measure(self, meter: ErrorMeter, advisor: Advisor) -> Curves:
        curves = CurveMeter(self.space, meter)
        if advisor.has_alternative and not advisor.may_pay(self._at_best(curves)):
            return {}
        self._confirm()
        curves.measure([d for each in self.bundles() for d in evenly_spread(_pruned(each))])
        rounds = max(2, meter.most_trials // _TRIALS_AT_ONCE)
        for count in map(len, np.array_split(range(meter.most_trials), rounds)):
            if not curves.check(advisor.likely_cuts(self._for_bundles(curves)), count):
                break
        return self._for_bundles(curves)

    def _confirm(self) -> None:
        """Pin the dimensions that can't really be cut."""

    def _at_best(self, curves: CurveMeter) -> Curves:
        """Measure a few dimensions of each size, and give all the others the least error found."""
        alike: dict[tuple[str, int], list[PrunedDimension]] = {}
        for dimension in self.space.free:
            alike.setdefault((dimension.unit, dimension.size), []).append(dimension)
        curves.measure([each for some in alike.values() for each in evenly_spread(some)])
        known, hoped = curves.curves(), dict[SearchDimension, ErrorCurve]()
        for some in alike.values():
            if found := [known[each] for each in some if each in known]:
                errors = np.min([each.at(found[0].cuts) for each in found], 0)
                hoped |= {each: known.get(each, ErrorCurve(found[0].cuts, errors)) for each in some}
        return {each: hoped[each] for each in self.space.free if each in hoped}

    def _for_bundles(self, curves: CurveMeter) -> Curves:
        """Only the sum of a bundle's errors matters, so those not measured get the others' mean."""
        known, found = curves.curves(), dict[SearchDimension, ErrorCurve]()
        for bundle in map(_pruned, self.bundles()):
            for dimension in bundle:
                cuts = dimension.choices(1, 1)
                if errors := [known[each].at(cuts) for each in bundle if each in known]:
                    found[dimension] = known.get(dimension) or ErrorCurve(cuts, np.mean(errors, 0))
                else:
                    self.space.pin(dimension, UNREACHED)
        return found

    def config_list(self, cuts: Cuts) -> list[Entry]:
        """Return the entries with which a pruner makes these cuts in the dense model."""
        return self.space.config_list([cuts.get(dimension, 0) for dimension in self.space.free])


def _pruned(bundle: Bundle) -> list[PrunedDimension]:
    return [each for each in bundle.dimensions if isinstance(each, PrunedDimension)]


def prune(subject: Subject, work: Work, entries: Sequence[Entry], algorithm: str) -> None:
    """Mask the model in memory. One on disk is also shrunk, since that happens block by block."""
    data = work.calibration or subject.calibration
    entries = list(filter(None, (_renamed(entry, work) for entry in entries)))
    if subject.on_disk is not None:
        work.model = prune_by_block(
            work.model,
            subject.dummy_input,
            data.batches,
            entries,
            pruning_algorithm=algorithm,
            forward=data.forward,
            validation=list(data.batches)[:1],
            folder=work.folder and work.folder / algorithm,
        ).model
        return
    unshare(work.model)
    pruner = OneshotPruner(
        work.model,
        entries,
        algorithm if work.calibration else _DRAFT_ALGORITHMS[algorithm],
        dummy_input=subject.dummy_input,
        process_group=False,
    )
    pruner.compress(data.batches, forward=data.forward)
    pruner.finalize()


def _renamed(entry: Entry, work: Work) -> Entry | None:
    key = "op_names" if "op_names" in entry else "tensor_fqn"
    names = [name for name in map(work.rename, entry[key]) if name is not None]
    return entry | {key: names} if names else None


class Sparsity(PruningMethod):
    """Zeroes single weights. A file then needs a bit for each, to say which those are."""

    name = "sparsity"
    saves: ClassVar[Sequence[str]] = ("nonzeros", "bytes")

    def __init__(self, subject: Subject, space: SearchSpace | None = None) -> None:
        super().__init__(subject, space or weight_space(subject.dense, subject.config_list))
        if "bytes" in subject.goal.kinds:
            for dimension in self.space.free:
                assert isinstance(dimension, WeightDimension)
                bits = 8 * dimension.wrappers[0].ref.tensor.itemsize
                dimension.stored_bits = 4 if "quantize" in subject.goal.methods else bits

    def limits(self, largest: Sequence[nn.Module]) -> list[str]:
        pins = [f"The weights of {name!r} stay: {why}" for name, why in list(self.pins.items())[:3]]
        return [*pins, "Only linear layers and convolutions lose weights"]

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if is_cut := any(map(cuts.get, self.space.free)):
            prune(self.subject, work, self.config_list(cuts), self.space.algorithm)
        return is_cut
