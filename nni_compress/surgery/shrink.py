"""Removing dead channels and heads: plan the edits, apply them to a copy, and compare the two."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from nni_compress.errors import ConfigError, listing, warn
from nni_compress.execution.models import unwrap
from nni_compress.execution.modes import outside_inference_mode
from nni_compress.execution.tensors import index_tensors, join
from nni_compress.execution.torch_private import (
    buffer_slots,
    parameter_slots,
)
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import Group, Role
from nni_compress.layers.adapter import (
    weights_of,
)
from nni_compress.layers.obstacles import obstacle
from nni_compress.layers.pretrained import is_pretrained
from nni_compress.surgery import check, pretrained_config
from nni_compress.surgery.blueprint import Blueprint
from nni_compress.surgery.dead_units import find_cuts, folds_of
from nni_compress.surgery.edits import SetConfig, Surgery
from nni_compress.surgery.report import GroupReport, Result, ShrinkReport

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger(__name__)
_REMEDY = (
    "let that code infer the size, as x.flatten(1) or view(batch, length, heads, -1) do, or "
    "leave these layers unpruned"
)


@outside_inference_mode
def shrink(model: _Model, dummy_input: Any, *, exact: bool = True) -> Result[_Model, ShrinkReport]:
    """Return a copy of the model without its dead channels and heads, and a report.

    It reads the zeros in the weights, so any tool's masks will do. The copy is run beside the
    model; what can't be removed without changing the result stays, and the report says why.

    Args:
        dummy_input: A tensor, a tuple of positional arguments, or a mapping of keyword arguments.
        exact: False also removes channels that emit a constant into a padded convolution. That
            changes the result near the borders, and warns by how much.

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
    run: check.Run


class Shrinker(Generic[_Model]):
    """Cuts as many groups as it can while the shrunk copy still computes what the model does.

    Attributes:
        model: The shrunk copy.
        surgery: The edits that turn the original into that copy.
    """

    def __init__(self, model: _Model, dummy_input: Any, *, exact: bool) -> None:
        self._model: _Model = unwrap(model)  # type: ignore[assignment]
        self._tensors = index_tensors(self._model)
        self._probe = check.probe_for(dummy_input)
        self._graph = analyse(self._model, self._probe, self._tensors)
        self._folds = folds_of(self._graph)
        self._cuts = find_cuts(self._graph, self._folds, exact=exact)
        self._expected = self._observe(self._model)

        wanted = [index for index, cut in enumerate(self._cuts) if not cut.keep.all()]
        best = self._attempt(wanted)
        if isinstance(best, str):
            best = self._bisect(self._unchanged(), wanted, best)
        self._best = best
        self._config_changes = self._find_config()
        config_edits = [SetConfig("", *change) for change in (self._config_changes or {}).items()]
        self.model = Surgery(config_edits).apply(best.model)
        self.surgery = Surgery([*best.surgery.edits, *config_edits])
        self.report = self._report()

    def _observe(self, model: nn.Module) -> check.Run:
        return check.observe(model, self._probe, training_path=self._graph.record.has_training_path)

    def _unchanged(self) -> _Attempt[_Model]:
        attempt = self._attempt([])
        if isinstance(attempt, str):
            raise ConfigError(
                f"even an unchanged copy of the model doesn't match it ({attempt}), so a shrunk "
                "one can't be checked; in eval mode it must give the same result each time"
            )
        return attempt

    def _bisect(self, good: _Attempt[_Model], groups: list[int], failure: str) -> _Attempt[_Model]:
        """Add to `good` as many of `groups` as possible. Adding all of them has given `failure`."""
        if len(groups) == 1:
            _log.info("can't cut %r: %s", self._graph.groups[groups[0]].layers[0], failure)
            self._cuts[groups[0]].notes.append(f"{failure}; {_REMEDY}")
            return good
        for half in (groups[: len(groups) // 2], groups[len(groups) // 2 :]):
            attempt = self._attempt(good.groups + half)
            good = self._bisect(good, half, attempt) if isinstance(attempt, str) else attempt
        return good

    def _attempt(self, groups: list[int]) -> _Attempt[_Model] | str:
        """Return a checked copy with these groups cut, or a sentence that says what went wrong."""
        cuts = {index: self._cuts[index] for index in groups}
        blueprint = Blueprint(self._model, self._graph, self._folds, cuts)
        expected = self._expected
        if not all(cut.is_exact for cut in cuts.values()):
            expected = self._observe(blueprint.at_full_size().on_copy(self._model))

        # A guessed size may turn out to be part of the maths, as in a scale of `dim ** -0.5`.
        failures, tried = [], None
        for guess_sizes in (True, False):
            sizes = blueprint.sizes(guess=guess_sizes)
            if sizes == tried:
                break
            tried, surgery = sizes, blueprint.surgery(sizes)
            twin = surgery.on_copy(self._model)
            try:
                run = self._observe(twin)
            except ConfigError as error:
                return check.blame(error, twin)
            failure = check.mismatch(run, expected, lambda name: self._kept(blueprint, name))
            if failure is None:
                return _Attempt(groups, surgery, twin, run)
            failures.append(failure)
        return failures[0]

    def _kept(self, blueprint: Blueprint, name: str) -> Tensor | None:
        """Return which outputs a layer keeps, or None if the norm after it absorbed constants."""
        weights = weights_of(self._model.get_submodule(name))
        ref = self._tensors.get(join(name, weights[0].attribute)) if weights else None
        if ref is None or (ref in self._folds and self._folds[ref].sign < 0):
            return None
        return blueprint.kept_along(ref, weights[0].outputs)

    def _find_config(self) -> dict[str, int] | None:
        if not self._best.groups or not is_pretrained(self._model):
            return {}
        cuts = {index: self._cuts[index] for index in self._best.groups}
        blueprint = Blueprint(self._model, self._graph, self._folds, cuts)
        return pretrained_config.find_config(self._best.model, blueprint.head_counts())

    def _report(self) -> ShrinkReport:
        notes = []
        outputs = self._expected.outputs.items()
        changes = (check.difference(self._best.run.outputs[path], full) for path, full in outputs)
        difference = max(changes, default=0.0)
        if not all(self._cuts[index].is_exact for index in self._best.groups):
            notes.append(
                f"The cut isn't exact: outputs differ by up to {difference:.1%} of their scale. "
                "Fine-tune the model, or prune with dummy_input=... for an exact one."
            )
            warn(notes[-1])
        dead = [index for index, cut in enumerate(self._cuts) if not cut.keep.all()]
        if broke := [self._graph.groups[i].layers[0] for i in dead if i not in self._best.groups]:
            warn(
                f"the pruned channels of {listing(broke)} stay, since the model's code can't run "
                "without them; the report says where"
            )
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
        if self._config_changes is None:
            notes.append("The config can't express the new widths: use save and load.")
        elif self._config_changes:
            notes.append(f"The config now has {self._config_changes}: from_pretrained reads it.")

        rows = []
        for index, (group, cut) in enumerate(zip(self._graph.groups, self._cuts, strict=True)):
            everything = torch.ones_like(cut.keep)
            keep = cut.keep if index in self._best.groups else everything
            before, after = _count(group, everything), _count(group, keep)
            rows.append(
                GroupReport(tuple(group.layers), group.unit, before, after, "; ".join(cut.notes))
            )
        before, after = (
            sum(p.numel() for p in m.parameters()) for m in (self._model, self._best.model)
        )
        return ShrinkReport(tuple(rows), before, after, difference, tuple(notes))


def _count(group: Group, keep: Tensor) -> int:
    """Count the kept units. Filters are counted in the first layer, where a unit may be several."""
    first = next(member for member in group.members if member.role is Role.PRODUCES)
    return int(keep.sum() if group.unit != "filters" else first.per_channel(keep, False).sum())
