"""Removing dead channels and heads: plan the edits, apply them to a copy, and compare the two."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.batches import device_of
from nni_compress.execution.closeness import difference
from nni_compress.execution.models import structural_copy, unwrap
from nni_compress.execution.modes import entry_point
from nni_compress.execution.tensors import index_tensors, join
from nni_compress.execution.torch_private import buffer_slots, parameter_slots
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import Group, Role
from nni_compress.layers.adapter import weights_of
from nni_compress.layers.layout import StackedAxis
from nni_compress.layers.obstacles import obstacle, refuse_quantized
from nni_compress.layers.pretrained import pretrained_parts
from nni_compress.layers.routers import find_mixtures, is_skipping, skip_masked_experts
from nni_compress.surgery import check, probes
from nni_compress.surgery.blueprint import Blueprint
from nni_compress.surgery.dead_units import find_cuts, folds_of
from nni_compress.surgery.edits import Edit, Surgery, weight_folds
from nni_compress.surgery.pretrained_config import alignment_edits, config_edits
from nni_compress.surgery.probes import Probe
from nni_compress.surgery.report import GroupReport, Result, ShrinkReport, describe_edits
from nni_compress.surgery.screening import screen

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger(__name__)
_REMEDY = (
    "let that code infer the size, as x.flatten(1) or view(batch, length, heads, -1) do, or "
    "leave these layers unpruned"
)
# A narrower stream rounds every sum differently, which attention on large logits magnifies.
_HIDDEN_ROUNDING = 0.02
_BY_PADDING = "Fine-tune the model, or prune with dummy_input=... for an exact one."
_UNDER_LAYER_NORM = (
    "A LayerNorm's mean is now over fewer channels. refit_filter has allowed for that; after any "
    "other masker, fine-tune the model."
)


@entry_point("shrinking")
def shrink(model: _Model, dummy_input: Any, *, exact: bool = True) -> Result[_Model, ShrinkReport]:
    """Return a copy of the model without its dead channels and heads, and a report.

    It reads the zeros in the weights, so any tool's masks will do. The copy is run beside the
    model; what can't be removed without changing the result stays, and the report says why.

    Args:
        dummy_input: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        exact: False also removes channels that emit a constant into a padded convolution, and
            those that a LayerNorm spans. That changes the result, and warns by how much.

    Examples:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))
        >>> _ = nc.L1FilterPruner(model, [{"op_names": ["0"], "sparsity": 0.75}]).compress()
        >>> nc.shrink(model, torch.randn(2, 8)).model[2]
        Linear(in_features=16, out_features=2, bias=True)
    """
    shrinker = Shrinker(model, dummy_input, exact=exact)
    return Result(shrinker.model, shrinker.report)


@dataclass(frozen=True)
class _Attempt(Generic[_Model]):
    groups: list[int]
    surgery: Surgery
    model: _Model


class Shrinker(Generic[_Model]):
    """Cuts as many groups as it can while the shrunk copy still computes what the model does.

    Args:
        calibration: More data on which the copy must run and agree with the model.

    Attributes:
        model: The shrunk copy.
        surgery: The edits that turn the original into that copy.
    """

    def __init__(
        self,
        model: _Model,
        dummy_input: Any,
        *,
        exact: bool,
        calibration: Calibration | None = None,
    ) -> None:
        original: _Model = unwrap(model)  # type: ignore[assignment]
        refuse_quantized(original, "shrinking")
        weight_edits = weight_folds(original)
        self._model = Surgery(weight_edits).on_copy(original) if weight_edits else original
        if any(
            m.has_masked_experts() and not is_skipping(m.router) for m in find_mixtures(original)
        ):
            skip_masked_experts(twin := structural_copy(self._model))  # it came from a state_dict
            self._model = twin
        self._tensors = index_tensors(self._model)
        example = probes.with_noise(dummy_input)
        self._graph = analyse(self._model, example, self._tensors)
        self._folds = folds_of(self._graph)
        self._cuts = find_cuts(self._graph, self._folds, exact=exact)
        wanted = [index for index, cut in enumerate(self._cuts) if not cut.keep.all()]

        examples = [example, *(probes.varied_examples(self._model, example) if wanted else ())]
        self._may_hide_attention = all(map(probes.has_one_token, examples))
        self._probes = list(map(probes.probe_of, examples))
        self._expected = self._observe(self._model, self._probes)
        self._best = self._search(wanted)
        if calibration is not None:
            self._confirm(calibration)

        best = self._best
        edited = {edit.name.rpartition(".")[0] for edit in best.surgery.edits}
        first: list[Edit] = [fold for fold in weight_edits if fold.name in edited]
        first += self._config_edits()
        self.surgery = Surgery([*first, *best.surgery.edits])
        if first or weight_edits or not best.groups:
            self._best = best = replace(best, model=original)  # frees its copy before the next
            self.model = self.surgery.on_copy(original)
        else:
            self.model = best.model
        self.report = self._report(original)

    def _config_edits(self) -> list[Edit]:
        """Return the edits that make configs follow the cut. Models also read them as they run."""
        best = self._best
        if not best.groups or not pretrained_parts(self._model):
            return []
        kept = partial(self._kept, self._blueprint(best.groups))
        edits: list[Edit] = [*config_edits(best.model)]
        if edits:
            twin = Surgery(edits).apply(structural_copy(best.model))
            edits = edits if check.agrees(twin, best.model, self._probes[0]) else []
        return [*edits, *alignment_edits(self._model, kept)]

    def _observe(
        self, model: nn.Module, on: Sequence[Probe], guides: Sequence[check.Guide] = ()
    ) -> list[check.Run]:
        training = self._probes[0] if self._graph.record.has_training_path else None
        return [
            check.observe(model, probe, guide, training_path=probe is training)
            for probe, guide in zip_longest(on, guides)
        ]

    def _confirm(self, calibration: Calibration) -> None:
        """Run every batch, and compare the models on each that takes a new path through the code.

        One that shows a fault joins the probes, and the search is repeated.
        """
        paths, reference = set(), self._reference(self._best.groups)
        for batch in calibration.batches_on(device_of(self._model)):
            probe, best = probes.probe_of_batch(calibration, batch), self._best
            if not best.groups or (path := probes.path_of(probe, best.model)) in paths:
                continue
            # In half precision, outputs may disagree although every layer is right.
            if check.agrees(best.model, reference, probe) or not self._fault(
                best.model, best.groups, [probe], [check.observe(reference, probe)]
            ):
                paths.add(path)
            else:
                paths.clear()
                self._probes.append(probe)
                self._expected = self._observe(self._model, self._probes)
                self._best = self._search(best.groups)
                reference = self._reference(self._best.groups)

    def _reference(self, groups: list[int]) -> nn.Module:
        """Return a model of the full size that computes what one with these cuts must."""
        if self._are_exact(groups):
            return self._model
        return self._blueprint(groups).at_full_size().on_copy(self._model)

    def _are_exact(self, groups: list[int]) -> bool:
        return all(self._cuts[index].is_exact for index in groups)

    def _search(self, groups: list[int]) -> _Attempt[_Model]:
        """Return a checked copy in which as many as possible of these groups are cut."""
        attempt = self._attempt(groups)
        if not isinstance(attempt, str):
            return attempt
        unchanged = self._unchanged()
        exact = {index: self._graph.groups[index] for index in groups if self._cuts[index].is_exact}
        failures = screen(self._model, exact, self._copies, self._probes[-1])
        for index, failure in failures.items():
            self._give_up(index, failure)
        if failures:
            groups = [index for index in groups if index not in failures]
            attempt = self._attempt(groups)
        return self._bisect(unchanged, groups, attempt) if isinstance(attempt, str) else attempt

    def _unchanged(self) -> _Attempt[_Model]:
        attempt = self._attempt([])
        if isinstance(attempt, str):
            raise ConfigError(
                f"even an unchanged copy of the model doesn't match it ({attempt}), so a shrunk "
                "one can't be checked; in eval mode it must give the same result each time"
            )
        return attempt

    def _give_up(self, group: int, failure: str) -> None:
        _log.info("can't cut %r: %s", self._graph.groups[group].layers[0], failure)
        self._cuts[group].notes.append(f"{failure}; {_REMEDY}")

    def _bisect(self, good: _Attempt[_Model], groups: list[int], failure: str) -> _Attempt[_Model]:
        """Add to `good` as many of `groups` as possible. Adding all of them has given `failure`."""
        if len(groups) == 1:
            self._give_up(groups[0], failure)
            return good
        for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
            attempt = self._attempt(good.groups + half)
            good = self._bisect(good, half, attempt) if isinstance(attempt, str) else attempt
        return good

    def _blueprint(self, groups: list[int]) -> Blueprint:
        cuts = {index: self._cuts[index] for index in groups}
        return Blueprint(self._model, self._graph, self._folds, cuts)

    def _copies(self, groups: list[int]) -> Iterator[nn.Module]:
        return (surgery.on_copy(self._model) for surgery in self._blueprint(groups).surgeries())

    def _attempt(self, groups: list[int]) -> _Attempt[_Model] | str:
        """Return a checked copy with these groups cut, or a sentence that says what went wrong."""
        expected, failures = self._expected, []
        if not self._are_exact(groups):
            expected = self._observe(self._reference(groups), self._probes)
        for surgery in self._blueprint(groups).surgeries():
            twin = surgery.on_copy(self._model) if groups else structural_copy(self._model)
            if (failure := self._fault(twin, groups, self._probes, expected)) is None:
                return _Attempt(groups, surgery, twin)
            failures.append(failure)
        return failures[0]

    def _fault(
        self, twin: nn.Module, groups: list[int], on: Sequence[Probe], expected: list[check.Run]
    ) -> str | None:
        """Say where a copy with these groups cut fails, or first differs from the expected runs."""
        kept = cache(partial(self._kept, self._blueprint(groups)))
        floor = _HIDDEN_ROUNDING * any(self._graph.groups[index].is_hidden for index in groups)
        try:
            runs = self._observe(twin, on, [(run, kept) for run in expected])
        except ConfigError as error:
            return check.blame(error, twin)
        pairs = zip(runs, expected, strict=True)
        return next(filter(None, (check.mismatch(*pair, kept, floor) for pair in pairs)), None)

    def _kept(self, blueprint: Blueprint, name: str) -> Tensor | None:
        """Return which outputs a layer keeps, or None if the norm after it absorbed constants."""
        if not (weights := weights_of(self._model.get_submodule(name))):
            return None
        ref, outputs = self._tensors.get(join(name, weights[-1].attribute)), weights[-1].outputs
        if ref is None or (ref in self._folds and self._folds[ref].sign < 0):
            return None
        kept = blueprint.kept_along(ref, outputs)
        is_summed = isinstance(outputs, StackedAxis)  # over the experts
        return kept.view(outputs.groups, -1).any(0) if is_summed else kept

    def _report(self, original: nn.Module) -> ShrinkReport:
        notes, done = describe_edits(self.model), set(self._best.groups)
        outputs = check.observe(self.model, self._probes[0]).outputs.items()
        changes = (difference(each, self._expected[0].outputs[path]) for path, each in outputs)
        largest = max(changes, default=0.0)
        if inexact := [index for index in self._best.groups if not self._cuts[index].is_exact]:
            is_hidden = any(self._graph.groups[index].is_hidden for index in inexact)
            notes.append(
                f"The cut isn't exact: outputs differ by up to {largest:.1%} of their scale. "
                + (_UNDER_LAYER_NORM if is_hidden else _BY_PADDING)
            )
            warn(notes[-1])
        dead = [index for index, cut in enumerate(self._cuts) if not cut.keep.all()]
        if broke := [self._graph.groups[i].layers[0] for i in dead if i not in done]:
            warn(
                f"the pruned channels of {listing(broke)} stay, since the model's code can't run "
                "without them; the report says where"
            )
        if self._may_hide_attention and any(self._graph.groups[i].unit == "heads" for i in done):
            notes.append(
                "dummy_input seems to have one token, which hides attention from the check, and it "
                "couldn't be lengthened. Use a longer one."
            )
            warn(notes[-1])
        if not dead:
            notes.append("No channel can go. A filter pruner must have cut some first.")
        if self._graph.unreached:
            notes.append(
                f"dummy_input didn't reach {listing(self._graph.unreached)}. If other inputs do, "
                "the channels that those layers read may be gone: use such an input."
            )
        for name, module in self._model.named_modules():
            if "weight_orig" in parameter_slots(module) and "weight_mask" in buffer_slots(module):
                notes.append(f"{name!r} {obstacle(module, 'weight')}, and likewise others.")
                break

        rows = []
        for index, (group, cut) in enumerate(zip(self._graph.groups, self._cuts, strict=True)):
            everything = torch.ones_like(cut.keep)
            keep = cut.keep if index in done else everything
            before, after = _count(group, everything), _count(group, keep)
            rows.append(
                GroupReport(tuple(group.layers), group.unit, before, after, "; ".join(cut.notes))
            )
        before, after = (sum(p.numel() for p in m.parameters()) for m in (original, self.model))
        return ShrinkReport(tuple(rows), before, after, largest, tuple(notes))


def _count(group: Group, keep: Tensor) -> int:
    """Count the kept units. Filters are counted in the first layer, where a unit may be several."""
    first = next(member for member in group.members if member.role is Role.PRODUCES)
    return int(keep.sum() if group.unit != "filters" else first.per_channel(keep, False).sum())
