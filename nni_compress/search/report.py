"""The result and the report that `auto_compress` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import nn

from nni_compress.execution.modes import entry_point
from nni_compress.profiling.fidelity import Fidelity
from nni_compress.support.tables import Rows, format_table
from nni_compress.surgery.report import Result

_Model = TypeVar("_Model", bound=nn.Module)
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Choice:
    """The units in a group or layer before and after pruning, and the estimated error.

    `error` is the relative squared error of the model's outputs if nothing else were pruned.
    """

    name: str
    unit: str
    before: int
    after: int
    error: float


@dataclass(frozen=True)
class Contribution:
    """The model as one method left it, with its costs as shares of the dense model's."""

    name: str
    costs: Mapping[str, float]
    fidelity: Fidelity


@dataclass(frozen=True)
class Neighbour:
    """An estimate of the fidelity's value at another budget."""

    kind: str
    cost: float
    fidelity: float


@dataclass(frozen=True)
class Later(Generic[_Value]):
    """The value of a report's field, which is measured when it is first read."""

    measure: Callable[[], _Value]


class _WhenRead(Generic[_Value]):
    """A field that may be given a `Later`."""

    def __init__(self, default: _Value) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, report: object, owner: type | None = None) -> _Value:
        fields = {} if report is None else vars(report)
        if isinstance(value := fields.get(self._name, self._default), Later):
            with entry_point("measuring for the report"):
                value = fields[self._name] = value.measure()
        return value  # type: ignore[no-any-return]

    def __set__(self, report: object, value: _Value | Later[_Value]) -> None:
        vars(report)[self._name] = value


@dataclass(frozen=True, repr=False)
class AutoReport(Rows[Choice]):
    """What the search chose. It prints as a table, and iterating over it yields each `Choice`.

    The last three attributes, and a `fidelity` that takes a second refit, are measured when
    they are first read. For that, the report holds a copy of the dense model, and the batches.

    Attributes:
        pruning_algorithm: The masker to use with the result's `config_list` to reproduce the model.
        budgets: The requested costs, as fractions of the dense model's.
        reached: The measured costs, as fractions of the dense model's.
        scores: The evaluator's scores under the keys `dense` and `compressed`. It is empty if there
            was no evaluator.
        pinned: For each selected layer or large weight that couldn't be pruned, the reason.
        notes: What else the user should know of the result, such as how to load it again.
        fidelity: How close the result is to the dense model, on samples that it wasn't fitted on.
        contributions: If several methods could act, one for each that did, in their order.
        plain_int8: What rounding the dense model to eight bits gives, if the search could quantise.
        neighbours: What other budgets would give.
    """

    choices: tuple[Choice, ...]
    pruning_algorithm: str
    budgets: Mapping[str, float]
    reached: Mapping[str, float]
    scores: Mapping[str, float]
    pinned: Mapping[str, str]
    notes: tuple[str, ...] = ()
    fidelity: _WhenRead[Fidelity | None] = _WhenRead(None)  # None only in older releases' pickles
    contributions: _WhenRead[tuple[Contribution, ...]] = _WhenRead(())
    plain_int8: _WhenRead[Contribution | None] = _WhenRead(None)
    neighbours: _WhenRead[tuple[Neighbour, ...]] = _WhenRead(())

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self)}

    def __repr__(self) -> str:
        rows = [[c.name, c.unit, f"{c.before:,}", f"{c.after:,}", f"{c.error:.1e}"] for c in self]
        lines = [format_table(["layers", "unit", "before", "after", "error alone"], rows, "<<>>>")]
        lines = lines if rows else ["Nothing had to be cut."]
        lines += [f"{name} isn't cut: {reason}" for name, reason in self.pinned.items()]
        if self.contributions:
            lines.append(self._table_of_methods())
        for kind, share in self.reached.items():
            budget = f" (budget {self.budgets[kind]:.1%})" if kind in self.budgets else ""
            lines.append(f"{kind}: {share:.1%} of the dense model's{budget}")
        if self.fidelity is not None:
            lines.append(f"fidelity: {self.fidelity}")
        if self.scores:
            lines.append(
                f"score: {self.scores['compressed']:.4g}, dense {self.scores['dense']:.4g}"
            )
        return "\n".join([*lines, *self.notes])

    def _table_of_methods(self) -> str:
        named = [(f"after {each.name}", each) for each in self.contributions]
        if isinstance(baseline := vars(self).get("plain_int8"), Contribution):  # it has been read
            named.append((f"{baseline.name}, to compare", baseline))
        rows = [
            [name, *(f"{each.costs[k]:.1%}" for k in self.reached), f"{each.fidelity.value:.4f}"]
            for name, each in named
        ]
        header = ["", *self.reached, self.contributions[0].fidelity.measure]
        return format_table(header, rows, "<" + ">" * (len(header) - 1))


@dataclass(frozen=True, repr=False)
class AutoResult(Result[_Model, AutoReport]):
    """The compressed model, its report, and a plain-data `config_list` of what was pruned."""

    config_list: list[dict[str, Any]]
