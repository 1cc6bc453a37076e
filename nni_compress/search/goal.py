"""What the user asks of the search, and checking that it makes sense."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nni_compress.config import values
from nni_compress.errors import ConfigError
from nni_compress.formats.gguf.widths import SMALLEST_BLOCK
from nni_compress.runtimes import RUNTIMES

KINDS = ("macs", "params", "nonzeros", "latency", "bytes")
METHODS = ("width", "experts", "hidden", "depth", "sparsity", "quantize")
_OPTIONS = {
    "max_drop": (values.number(0), None),
    "round_to": (values.integer(1), None),
    "uniform": (values.FLAG, False),
    "runtime": (values.one_of(RUNTIMES), "torch"),
    "minimize": (values.one_of(["params", "bytes", "macs", "latency"]), "params"),
    "distill_steps": (values.integer(0), 0),
}
_SIZE = re.compile(r"(?P<number>\d+\.?\d*) *(?P<prefix>[KMG]?)(?P<binary>i?)B", re.IGNORECASE)
KEYS = (*KINDS, *_OPTIONS, "methods")

# For each kind of cost, such as "macs", a fraction of the dense model's cost.
Shares = Mapping[str, float]


@dataclass(frozen=True)
class Goal:
    """The arguments of `auto_compress` that are plain data, with their defaults filled in."""

    budgets: Shares
    max_drop: float | None
    round_to: int | None
    uniform: bool
    runtime: str
    minimize: str
    distill_steps: int
    methods: Sequence[str]
    size: float | None = None  # the budget for bytes, if it wasn't given as a share

    @property
    def fills(self) -> bool:
        """Whether it chooses among a runtime's many formats, after any pruning."""
        return RUNTIMES[self.runtime].runs_text and "quantize" in self.methods

    @property
    def kinds(self) -> list[str]:
        """The costs that the search has to predict."""
        return [*self.budgets] or [self.minimize]

    @property
    def needs_whole_model(self) -> str | None:
        """The argument, if any, with which the search can't go block by block."""
        asked = {kind: kind in self.kinds for kind in ("latency", "nonzeros")}
        asked |= {"max_drop": self.max_drop is not None, "distill_steps": self.distill_steps > 0}
        return next(filter(asked.get, asked), None)

    @property
    def is_plain(self) -> bool:
        """Whether one pruner does all the work, so that a `config_list` rebuilds the result."""
        is_one = self.methods == ["sparsity"] or set(self.methods) <= {"width", "experts"}
        return is_one and not self.distill_steps


def check_goal(asked: Mapping[str, Any]) -> Goal:
    """Validate some of `KEYS`. One that is missing or None has its default."""
    given = {key: value for key, value in asked.items() if value is not None}
    size = _size(given.get("bytes"))
    given |= {} if size is None else {"bytes": 1.0}  # until the dense model's size is known
    budgets = {k: values.check(given[k], values.SHARE, k) for k in KINDS if k in given}
    options: dict[str, Any] = {
        key: values.check(given[key], schema, key) if key in given else default
        for key, (schema, default) in _OPTIONS.items()
    }
    if "max_drop" in given:
        if budgets:
            raise ConfigError(
                f"max_drop and {next(iter(budgets))} contradict each other: one asks for the "
                "smallest model of a given quality, the other for the best of a given size; give "
                "one of them",
                path=("max_drop",),
            )
    elif not budgets:
        raise ConfigError(
            "there is no budget; give macs, params, nonzeros, latency or bytes as a share of the "
            "dense model's, such as macs=0.5, or max_drop with an evaluator"
        )
    if budgets and options["minimize"] != "params":
        raise ConfigError("minimize goes with max_drop, and not with a budget", path=("minimize",))
    usual = ["sparsity" if "nonzeros" in budgets else "width"]
    if is_for_text := RUNTIMES[options["runtime"]].runs_text:
        if key := min(given.keys() & {"latency", "nonzeros", "max_drop"}, default=None):
            raise ConfigError(
                f"{key} doesn't go with runtime={options['runtime']!r}, which we can't time, and "
                "which stores every zero; give bytes, params or macs",
                path=(key,),
            )
        usual = ["quantize" if kind == "bytes" else "width" for kind in budgets]
        options |= {"uniform": True, "round_to": options["round_to"] or SMALLEST_BLOCK}
    methods = _check_methods(given.get("methods", usual))
    methods = [name for name in methods if not (is_for_text and name == "sparsity")]
    if (
        is_for_text
        and methods == ["quantize"]
        and (other := min(budgets.keys() - {"bytes"}, default=None))
    ):
        raise ConfigError(
            f'quantising can\'t reduce {other}; add "width" to methods', path=(other,)
        )
    if "nonzeros" in budgets:
        conflicts = [key for key in (*budgets, "round_to") if key in given and key != "nonzeros"]
        if conflicts:
            other = conflicts[0]
            raise ConfigError(
                f"nonzeros and {other} contradict each other: nonzeros cuts single weights, "
                f"which changes no width; leave one out, or call auto_compress for {other} first",
                path=("nonzeros",),
            )
    return Goal(budgets, methods=methods, size=size, **options)


def _size(given: Any) -> float | None:
    """Return the bytes in a text such as "90MB" or "1.5 GiB", and None for any other value."""
    found = _SIZE.fullmatch(given.strip()) if isinstance(given, str) else None
    if found is None:
        if isinstance(given, str):
            raise ConfigError(
                f"'bytes' is the text {given!r:.40}, which must then have a unit, such as '90MB'",
                path=("bytes",),
            )
        return None
    base = 1024 if found["binary"] else 1000
    return float(float(found["number"]) * base ** " KMG".index(found["prefix"].upper() or " "))


def _check_methods(given: Any) -> list[str]:
    names = values.check(list(given) if isinstance(given, set) else given, values.NAMES, "methods")
    for name in names:
        values.check(name, values.one_of([*METHODS, "all"]), "methods", name="a name in 'methods'")
    return [name for name in METHODS if name in names or "all" in names]
