"""What `auto_compress` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery.report import Result

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True)
class Choice:
    """What one group or layer keeps, and the error that this cut alone would cause."""

    name: str
    unit: str
    before: int
    after: int
    error: float


@dataclass(frozen=True, repr=False)
class AutoReport(Rows[Choice]):
    """A `Choice` for each group or layer, which iterating gives. It prints as a table.

    Attributes:
        pruning_algorithm: The masker with which the result's `config_list` gives the model again.
        budgets: What was asked, as shares of the dense model's costs.
        reached: What was measured, likewise.
        scores: The evaluator's, for `dense` and `compressed`, if there was one.
        pinned: For each selected layer that couldn't be cut, the reason.
    """

    choices: tuple[Choice, ...]
    pruning_algorithm: str
    budgets: Mapping[str, float]
    reached: Mapping[str, float]
    scores: Mapping[str, float]
    pinned: Mapping[str, str]

    def __repr__(self) -> str:
        rows = [[c.name, c.unit, f"{c.before:,}", f"{c.after:,}", f"{c.error:.1e}"] for c in self]
        lines = [format_table(["layers", "unit", "before", "after", "error alone"], rows, "<<>>>")]
        lines += [f"{name} isn't cut: {reason}" for name, reason in self.pinned.items()]
        for kind, share in self.reached.items():
            budget = f" (budget {self.budgets[kind]:.1%})" if kind in self.budgets else ""
            lines.append(f"{kind}: {share:.1%} of the dense model's{budget}")
        if self.scores:
            lines.append(
                f"score: {self.scores['compressed']:.4g}, dense {self.scores['dense']:.4g}"
            )
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class AutoResult(Result[_Model, AutoReport]):
    """Also has the `config_list` that reproduces the model, as plain data."""

    config_list: list[dict[str, Any]]
