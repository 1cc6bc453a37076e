"""Keeping two runs of a mixture of experts on the same routes, where only rounding parts them.

A router's last choice for a token is often nearly tied with the next, and in bfloat16 exactly. The
other expert then gives quite another output, although nothing is wrong with the model.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nni_compress.execution.closeness import tolerance
from nni_compress.execution.watching import hooked
from nni_compress.layers.routers import Mixture, find_mixtures


class Routing(NamedTuple):
    """One call of some experts, with a row for each token.

    Attributes:
        chosen: Only the experts that aren't masked are counted, so shrinking doesn't change it.
    """

    chosen: Tensor
    gates: Tensor


Routes = Mapping[str, Sequence[Routing]]  # the calls of each mixture, by its name


@contextmanager
def noting_routes(model: nn.Module, guide: Routes) -> Iterator[Routes]:
    """Yield the routes as they are taken. A call that nearly matches the guide's follows that."""
    mixtures = {each.name: each for each in find_mixtures(model)}
    routes = {name: list[Routing]() for name in mixtures}

    def route(name: str, args: Any, kwargs: Any) -> Any:
        given, alive = [*args, *kwargs.values()], _alive(mixtures[name])
        tokens, chosen, gates = given[:3]
        own = Routing(torch.searchsorted(alive, chosen.long().contiguous()), gates.clone())
        ahead = guide.get(name, ())[len(routes[name]) :]
        if ahead and _may_follow(own, other := ahead[0], tokens):
            is_tipped = _others(own, other).any(-1, keepdim=True)
            given[1] = alive[other.chosen].to(chosen).where(is_tipped, chosen)
            given[2] = other.gates.where(is_tipped, gates)
        routes[name].append(own)
        return tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :], strict=True))

    with hooked({name: each.experts for name, each in mixtures.items()}, route):
        yield routes


def _alive(mixture: Mixture) -> Tensor:
    is_alive = mixture.weight.any(1) | (not mixture.has_masked_experts())
    return is_alive.nonzero()[:, 0]


def _others(own: Routing, guide: Routing) -> Tensor:
    """Tell for each choice whether the guide didn't make it."""
    return (own.chosen[..., None] != guide.chosen[..., None, :]).all(-1)


def _may_follow(own: Routing, guide: Routing, tokens: Tensor) -> bool:
    """Rounding tips few choices. A router that was cut wrongly changes many, which must show."""
    is_alike = own.chosen.shape == guide.chosen.shape == own.gates.shape
    return is_alike and bool(_others(own, guide).float().mean() <= tolerance(tokens))
