"""Statistics layer by layer, each from a model whose earlier layers are already pruned.

All batches go through the model side by side, and wait at each layer until it has been dealt with.
So each batch is run once, whatever the depth, and one layer's statistics are in memory at a time.
The model itself isn't changed: the passes are handed the new tensors in place of the old.
"""

from __future__ import annotations

import math
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.collector import calibrate, unreached_error
from nni_compress.calibration.data import Calibration
from nni_compress.calibration.lockstep import Pass, current_pass
from nni_compress.calibration.regression import Regression
from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.calibration.survey import Site, first_tensor, survey
from nni_compress.execution.batches import device_of
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.padding import named_arguments, real_tokens
from nni_compress.execution.precision import at_least_float32
from nni_compress.execution.tensors import TensorRef
from nni_compress.layers.weight import Wrapper
from nni_compress.support.progress import progress

_CHUNK_ROWS = 4096  # samples in one update: enough for fast products, few enough for memory
# A convolution early in a network has millions of positions. Far fewer say as much.
_ENOUGH_ROWS, _ENOUGH_PER_INPUT = 1 << 16, 32
_ARGUMENTS = "arguments"


def replay(
    model: nn.Module,
    tensors: Mapping[str, TensorRef],
    kinds: StatisticKinds,
    calibration: Calibration,
    wrappers: Sequence[Wrapper],
    substitutes: Mapping[int, Tensor] | None,
    optional: Container[Wrapper] = (),
) -> Generator[Wrapper, None, None]:
    """Yield the wrappers in the order of execution, each with its statistics filled in.

    Args:
        substitutes: New tensors by the id of the old. The caller adds to it as layers are pruned.
            None says that none will be, so that one set of passes is enough.
        optional: Wrappers that are left out, without an error, if the data doesn't reach them.
    """
    batches, run = calibration.batches_on(device_of(model)), partial(calibration.run, model)

    with evaluating(model), unfused_attention(), ExitStack() as stack:
        sites = survey(model, tensors, partial(run, batches[0]))
        # Where batches take different branches, the model's own order says who waits for whom.
        given = {wrapper.ref: wrapper for wrapper in wrappers}
        waiting = {id(ref.tensor): given[ref] for ref in tensors.values() if ref in given}
        bar = stack.enter_context(progress(range(len(waiting)), "pruning", unit="layer"))

        # A layer that runs several times must serve all its calls, so it can't wait at the first.
        shared = [waiting.pop(key) for key in list(waiting) if sites.get(key, Site()).calls > 1]
        if shared:
            calibrate(model, shared, kinds, calibration.with_batches(batches))
        for wrapper in shared:
            yield wrapper
            wrapper.statistics = {}
            bar.update()

        has_targets = any(
            isinstance(kind(w), Regression) for kind in kinds.values() for w in wrappers[:1]
        )
        changes = {} if substitutes is None else substitutes
        pruned = [Pass(partial(run, batch), waiting, changes) for batch in batches]
        dense: Sequence[Pass | None] = [None] * len(batches)
        if substitutes is None:
            dense = pruned
            sites = {k: replace(s, shortcut=None, is_rectified=False) for k, s in sites.items()}
        elif has_targets:
            dense = [Pass(partial(run, batch), waiting, {}) for batch in batches]
        passes = list(dict.fromkeys(filter(None, [*pruned, *dense])))
        stack.enter_context(model.register_forward_pre_hook(_note_arguments, with_kwargs=True))
        shortcuts = {sites[key].shortcut for key in waiting if key in sites and has_targets}
        for module in shortcuts - {None}:
            stack.enter_context(module.register_forward_pre_hook(_note_input, with_kwargs=True))  # type: ignore[union-attr]
        for each, batch in zip(pruned, batches, strict=True):
            each.notes[_ARGUMENTS] = dict(batch) if isinstance(batch, Mapping) else {}
        for each in passes:
            stack.callback(each.abandon)

        ready = passes
        while waiting:
            with torch.no_grad():
                for each in ready:
                    each.advance()
            reached = {_stop_of(each) for each in pruned}
            key = next((key for key in waiting if key in reached), None)
            if key is None:
                if missing := [w.label for w in waiting.values() if w not in optional]:
                    raise unreached_error(missing)
                return
            wrapper, site = waiting.pop(key), sites.get(key, Site())
            if site.projection is not None and any(
                id(p) in waiting for p in site.projection.parameters()
            ):
                site = replace(site, shortcut=None, is_rectified=False)  # that is still to change
            bar.set_postfix_str(wrapper.label)
            pairs = [pair for pair in zip(pruned, dense, strict=True) if _stop_of(pair[0]) == key]
            _collect(wrapper, site, kinds, pairs)
            yield wrapper
            wrapper.statistics = {}
            bar.update()
            ready = [each for each in passes if _stop_of(each) == key]
            if not any(sites.get(other, Site()).shortcut is site.shortcut for other in waiting):
                for each in ready:
                    each.notes.pop(site.shortcut, None)


def _stop_of(each: Pass | None) -> int | None:
    return None if each is None or each.pause is None else id(each.pause.operation.weight)


def _note_arguments(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (each := current_pass()) is not None:
        each.notes.setdefault(_ARGUMENTS, {}).update(named_arguments(model, args, kwargs))


def _note_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (each := current_pass()) is not None:
        each.notes[module] = first_tensor(args, kwargs)


@torch.no_grad()
def _collect(
    wrapper: Wrapper, site: Site, kinds: StatisticKinds, pairs: Sequence[tuple[Pass, Pass | None]]
) -> None:
    wrapper.statistics = {name: kind(wrapper) for name, kind in kinds.items()}
    enough = max(_ENOUGH_ROWS, _ENOUGH_PER_INPUT * wrapper.weight[0].numel()) // len(pairs) + 1
    for statistic in wrapper.statistics.values():
        if isinstance(statistic, Regression):
            statistic.site = site
        chunks = (
            c for pair in pairs for c in _samples(wrapper, site, statistic.observes, enough, *pair)
        )
        for chunk in _regrouped(chunks):
            statistic.update(*(chunk if isinstance(statistic, Regression) else chunk[:1]))
        if not statistic.state_dict():
            raise unreached_error([wrapper.label])


def _samples(
    wrapper: Wrapper, site: Site, source: str, enough: int, pruned: Pass, dense: Pass | None
) -> Iterator[tuple[Tensor, ...]]:
    """Rows of one batch's inputs, with the outputs that they should give if those are known."""
    assert pruned.pause is not None
    product = pruned.pause.operation.input
    view, leading = product.patches()
    if source == "inputs" and product.window is not None:
        view, leading = product.channels_last(product.tensor), 1
    shape = view.shape[:leading]
    rows = torch.arange(math.prod(shape), device=view.device)
    if product.window is None:
        real = real_tokens(pruned.notes[_ARGUMENTS], wrapper.name, shape)
        rows = rows if real is None else rows[real]
    elif len(rows) > enough:
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        rows = rows[order[:enough].sort().values]

    wanted = () if dense is None else _targets(site, pruned, dense)
    for part in rows.split(_CHUNK_ROWS) if len(rows) else ():
        inputs = at_least_float32(view[torch.unravel_index(part, shape)]).flatten(1)
        yield inputs, *(each[part] for each in wanted)


def _targets(site: Site, pruned: Pass, dense: Pass) -> tuple[Tensor, ...]:
    """The arguments of `Regression.update` that follow the patches, as far as they are known.

    The targets are the dense model's outputs less the bias, plus what the shortcut has drifted.
    """
    ours, theirs = pruned.pause, dense.pause
    if ours is None or theirs is None or theirs.run is None or site.is_routed:
        return ()
    product, other = ours.operation.input, theirs.operation
    if _stop_of(pruned) != _stop_of(dense) or product.tensor.shape != other.input.tensor.shape:
        return ()
    output = theirs.run()

    def rows(tensor: Tensor) -> Tensor:
        return product.channels_last(at_least_float32(tensor).reshape(output.shape))

    targets = rows(output) - (0 if other.bias is None else other.bias)
    gain = torch.ones_like(targets[0]) if site.gain is None else site.gain
    here, there = pruned.notes.get(site.shortcut), dense.notes.get(site.shortcut)
    shortcut: Tensor | int = 0
    if site.shortcut is not None:
        if site.projection is not None and here is not None and there is not None:
            here, there = site.projection(here), site.projection(there)
        if here is None or there is None or not here.numel() == there.numel() == output.numel():
            return (targets,)
        # A channel that the norm all but silences can't make up for the drift.
        floor = 0 if site.gain is None else 0.1 * gain.square().mean() + 1e-30
        shortcut = rows(there)
        targets += (shortcut - rows(here)) * (gain / (gain.square() + floor))
    if not site.is_rectified or product.window is None:
        return (targets,)
    before_relu = rows(output) * gain + (0 if site.shift is None else site.shift) + shortcut
    return targets, (-before_relu).clamp_(min=0) * (gain / (gain.square() + 1e-30))


def _regrouped(chunks: Iterator[tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
    """Join small chunks, since one large product is much faster than many small ones."""
    held: list[tuple[Tensor, ...]] = []
    for chunk in chunks:
        if held and (
            len(chunk) != len(held[0]) or sum(len(c[0]) for c in held) >= _CHUNK_ROWS // 2
        ):
            yield tuple(map(torch.cat, zip(*held, strict=True)))
            held = []
        held.append(chunk)
    if held:
        yield tuple(map(torch.cat, zip(*held, strict=True)))
