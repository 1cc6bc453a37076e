"""The router of a mixture of experts, and keeping it from choosing the experts that are masked.

An expert is masked by zeroing its weights and its row of the router's matrix. But that row gives a
logit of zero, which may well be among the largest. So such a router gets a `forward` that rules out
the experts whose rows are zero. It holds no state, and users' pickles name it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nni_compress.errors import ConfigError
from nni_compress.execution.tensors import join
from nni_compress.layers.experts import ExpertsAdapter

_IS_ROUTER = re.compile(r"Router|Gate$|Gating")
_ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")


@dataclass(frozen=True)
class Mixture:
    """A module of experts, and the router beside it that chooses among them.

    Attributes:
        name: The router's.
        weight: The router's matrix, with a row for each expert.
    """

    name: str
    parent: nn.Module
    router: nn.Module
    weight: Tensor
    experts: Any

    @property
    def groups(self) -> int:
        """The number of equal groups of experts, among which the router chooses first."""
        return self._setting("num_group", "n_group", "n_groups")

    @property
    def least(self) -> int:
        """The fewest experts with which a group can be routed to. Its best two give its score."""
        chosen = self._setting("top_k", "num_experts_per_tok")
        if self.groups == 1:
            return chosen
        return max(2, math.ceil(chosen / self._setting("topk_group")))

    @property
    def vectors(self) -> list[Tensor]:
        """The tensors with one value for each expert, such as the router's biases."""
        own = *self.parent.parameters(recurse=False), *self.parent.buffers(recurse=False)
        tensors = *own, *self.router.parameters(), *self.router.buffers()
        return [t for t in tensors if t.ndim and t.numel() == t.shape[-1] == len(self.weight)]

    def has_masked_experts(self) -> bool:
        if self.weight.is_meta or (is_alive := self.weight.any(1)).all() or not is_alive.any():
            return False
        return not any(self.experts.down_proj[int(i)].any() for i in (~is_alive).nonzero())

    def _setting(self, *names: str) -> int:
        found = (getattr(owner, n, None) for owner in (self.router, self.parent) for n in names)
        return int(next(filter(None, found), 1))


def find_mixtures(model: nn.Module) -> list[Mixture]:
    """Return the mixtures whose router is one matrix, with a row for each expert and no other."""
    mixtures = []
    for path, parent in model.named_modules():
        children = dict(parent.named_children())
        experts = [each for each in children.values() if ExpertsAdapter(each).has_stacks()]
        routers = [key for key, each in children.items() if _IS_ROUTER.search(type(each).__name__)]
        if len(experts) == len(routers) == 1:
            router, stack = children[routers[0]], ExpertsAdapter(experts[0]).module.down_proj
            matrices = [p for p in router.parameters() if p.ndim == 2 and len(p) > 1]
            if len(matrices) == 1 and len(matrices[0]) == stack.shape[0]:
                name = join(path, routers[0])
                mixtures.append(Mixture(name, parent, router, matrices[0], experts[0]))
    return mixtures


class RulingOut(TorchFunctionMode):
    """Gives some experts the lowest logit, and the lowest score after a bias is added to that.

    Args:
        experts: A flag for each. By default they are those whose row of the matrix is zero.
    """

    def __init__(self, experts: Tensor | None = None) -> None:
        super().__init__()
        self._experts = experts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name == "linear" and self._experts is None:
            is_alive = args[1].any(1)
            self._experts = ~is_alive & is_alive.any()
        if self._experts is None or name not in ("linear", *_ADDITIONS):
            return result
        if result.shape[-1:] != self._experts.shape:
            return result
        return result.masked_fill(self._experts, torch.finfo(result.dtype).min)


def skipping_forward(router: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with RulingOut():
        return type(router).forward(router, *args, **kwargs)


def is_skipping(router: nn.Module) -> bool:
    return getattr(vars(router).get("forward"), "func", None) is skipping_forward


def set_skipping(router: nn.Module, is_wanted: bool) -> None:
    if is_wanted:
        vars(router)["forward"] = partial(skipping_forward, router)
    elif is_skipping(router):
        del router.forward


def skip_masked_experts(model: nn.Module) -> None:
    """Make the routers that have masked experts skip those, and leave the others ordinary."""
    for mixture in find_mixtures(model):
        set_skipping(mixture.router, mixture.has_masked_experts())


@contextmanager
def skipping_masked_experts(routers: Iterable[nn.Module]) -> Iterator[None]:
    """Inside the block, these routers skip whatever experts are masked by then."""
    added = [router for router in routers if not is_skipping(router)]
    for router in added:
        set_skipping(router, True)
    try:
        yield
    finally:
        for router in added:
            set_skipping(router, False)


def refuse_masked_experts(model: nn.Module) -> None:
    """Raise if a program that only gets the weights would send tokens to masked experts."""
    for mixture in find_mixtures(model):
        if mixture.has_masked_experts():
            raise ConfigError(
                f"{mixture.name!r} has masked experts, which other programs would still route to; "
                "shrink the model first"
            )
