"""Finding, in a few runs, the many groups that a model's repeated blocks won't let go.

A failure ends a run of the whole model, so each run finds only one. But a group that lies within
one block can be tried on that block alone, with the inputs that it gets in the dense model. One run
of the dense model then tries every block.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from nni_compress.execution.batches import private_copy
from nni_compress.execution.closeness import are_close
from nni_compress.execution.outputs import output_tensors
from nni_compress.execution.watching import hooked
from nni_compress.graph.groups import Group
from nni_compress.surgery import check
from nni_compress.surgery.probes import Probe
from nni_compress.surgery.routing import noting_routes

# Yields copies of the model with the groups of these indices cut, in each way that might work.
Copies = Callable[[list[int]], Iterable[nn.Module]]


def screen(
    model: nn.Module, groups: Mapping[int, Group], copies: Copies, probe: Probe
) -> dict[int, str]:
    """Return what goes wrong for each group that its own block can't lose, by its index."""
    by_depth: dict[int, dict[str, list[int]]] = {}  # blocks of one depth don't overlap
    for index, group in groups.items():
        if block := _block_of(model, group):
            by_depth.setdefault(block.count("."), {}).setdefault(block, []).append(index)

    failures = {}
    for blocks in by_depth.values():
        suspects = {name: blocks[name] for name in _failing(model, blocks, copies, probe)}
        for column in itertools.zip_longest(*suspects.values()):
            alone = {name: [i] for name, i in zip(suspects, column, strict=True) if i is not None}
            for name, failure in _failing(model, alone, copies, probe).items():
                failures[alone[name][0]] = failure
    return failures


def _block_of(model: nn.Module, group: Group) -> str:
    """Return the smallest module with code of its own that holds all of a group's tensors."""
    places = [place for member in group.members for place in member.ref.places]
    path = list(os.path.commonprefix([place.module_name.split(".") for place in places]))  # noqa: RUF071
    while path and type(model.get_submodule(".".join(path))).__module__.startswith("torch.nn."):
        path.pop()
    return ".".join(path)


def _failing(
    model: nn.Module, blocks: Mapping[str, Sequence[int]], copies: Copies, probe: Probe
) -> dict[str, str]:
    """Return the blocks that fail in every copy with their groups cut, and the first failure."""
    found: dict[str, str] | None = None
    for twin in copies([index for indices in blocks.values() for index in indices]):
        failures = _try_blocks(model, twin, list(blocks if found is None else found), probe)
        found = failures if found is None else {name: found[name] for name in failures}
        if not found:
            break
    return found or {}


def _try_blocks(
    model: nn.Module, twin: nn.Module, names: list[str], probe: Probe
) -> dict[str, str]:
    """Run the model, and whenever it calls one of these blocks, call the twin's block too."""
    failures: dict[str, str] = {}
    results: dict[str, Any] = {}

    def before(name: str, args: Any, kwargs: Any) -> None:
        block = twin.get_submodule(name)
        args, kwargs = private_copy((args, kwargs))
        try:
            results[name] = block(*args, **kwargs)
        except Exception as error:
            failures.setdefault(name, check.blame(error, block, name))

    def after(name: str, args: Any, kwargs: Any, output: Any) -> None:
        actual, full = output_tensors(results.pop(name, None)), output_tensors(output)
        alike = {
            path: t for path, t in full.items() if path in actual and actual[path].shape == t.shape
        }
        if not are_close(actual, alike):
            failures.setdefault(name, f"the output of {name!r} would change")

    blocks = {name: model.get_submodule(name) for name in names}
    with (
        check.exactly(model),
        check.exactly(twin),
        hooked(blocks, before, after, goes_first=True),
        noting_routes(twin, {}) as routes,
        noting_routes(model, routes),
    ):
        probe(model)
    return failures
