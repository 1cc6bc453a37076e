"""What `auto_compress` does for a runtime that has many formats."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from nni_compress.calibration.data import Split
from nni_compress.config.entries import Entry
from nni_compress.profiling.fidelity import measure_fidelity
from nni_compress.quantizers.quantize import apply_recipe
from nni_compress.quantizers.recipe import Recipe
from nni_compress.quantizers.targets import entries_for
from nni_compress.rounders import RefitRounder
from nni_compress.runtimes import Runtime
from nni_compress.search.filling.choice import FormatChoice
from nni_compress.search.goal import Shares
from nni_compress.search.report import AutoReport, AutoResult, Choice
from nni_compress.support.files import PathLike

# Meets budgets by cutting width and depth, to shapes that the runtime takes.
Prune = Callable[[Shares, Split], AutoResult[nn.Module]]
_HEADROOM = 0.85  # a model that must be pruned is cut so far that not all weights get the least


@dataclass(frozen=True)
class Filling:
    """One model on its way to a file of a given size.

    Attributes:
        dense: As the runtime has `prepared` it.
        dense_size: What a budget in bytes is a share of.
        entries: The user's `config_list`, which may exclude layers or fix their formats.
    """

    dense: nn.Module
    dense_size: int
    dummy_input: Any
    runtime: Runtime
    tokenizer: Any
    entries: list[Entry]
    folder: PathLike | None

    def run(
        self, budgets: Shares, read_data: Callable[[], Split], prune: Prune | None
    ) -> AutoResult[nn.Module]:
        """Prune only for other budgets, or if no formats are small enough: it costs far more."""
        whole = self.dense_size
        size, choice = budgets.get("bytes", math.inf) * whole, self._choice(self.dense)
        others = {kind: share for kind, share in budgets.items() if kind != "bytes"}
        if choice.smallest > size and prune is not None:
            others["params"] = min(others.get("params", 1), _HEADROOM * size / choice.smallest)
        else:
            choice.require(size, whole, may_prune=False)
        data, model, pruned = read_data(), self.dense, None
        if others and prune is not None:
            pruned = prune(others, data)
            choice = self._choice(model := self.runtime.prepared(pruned.model, self.tokenizer))
            choice.require(size, whole, may_prune=True)

        chosen = choice.within(size, data.fitted)
        entries = entries_for({target: option.format for target, option in chosen.items()})
        recipe = Recipe(
            self.runtime,
            formats=self.runtime.find_formats(8),
            group_size=None,
            activations=None,  # the estimates are of the weights alone
            rounder=RefitRounder(),
            has_data=True,
        )
        result = apply_recipe(model, self.dummy_input, data, recipe, entries, self.folder, "refit")
        rows = [
            Choice(
                t.layer.label,
                f"bytes, as {o.format.name}",
                t.layer.ref.tensor.nbytes,
                o.bytes,
                o.divergence,
            )
            for t, o in chosen.items()
        ]
        reached = {"bytes": self.runtime.file_size(result.model, self.tokenizer) / whole}
        report = AutoReport(
            tuple(rows), "", budgets, reached, scores={}, pinned={}, fidelity=result.report.fidelity
        )
        if pruned is not None:
            report = replace(
                report,
                choices=(*pruned.report, *rows),
                reached={**pruned.report.reached, **reached},
                pinned=pruned.report.pinned,
                fidelity=measure_fidelity(result.model, self.dense, data.held_out, data.source),
            )
        return AutoResult(result.model, report, entries)

    def _choice(self, model: nn.Module) -> FormatChoice:
        return FormatChoice(model, self.runtime, self.entries, self.tokenizer)
