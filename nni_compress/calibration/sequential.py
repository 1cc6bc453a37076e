"""Collecting statistics layer by layer, each from a model whose earlier layers are changed already.

All batches go through the model in lockstep, and wait at each layer until the caller has dealt with
it. So each batch is run once however deep the model is, and only one layer's statistics are in
memory at a time. The model itself isn't changed: the passes are given the new tensors as
*substitutes* for the old. A second set of passes, without substitutes, gives the dense targets.
"""

from __future__ import annotations

from collections.abc import Container, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from nni_compress.calibration.collector import (
    Collector,
    Extras,
    has_data,
    takes_targets,
    unreached_error,
)
from nni_compress.calibration.data import Calibration
from nni_compress.calibration.fast_layout import in_fast_layout
from nni_compress.calibration.hook_stream import calibrate
from nni_compress.calibration.joining import JoinedWeight, MayJoin, join_layers, parts_of
from nni_compress.calibration.lockstep import Pass, Substitutes, current_pass
from nni_compress.calibration.merging import MAX_BATCHES, at_most
from nni_compress.calibration.mixtures import (
    OUTPUT,
    ROUTES,
    ExpertUse,
    MixtureBatches,
    mixture_samples,
)
from nni_compress.calibration.regression import CarefulRegression, Regression
from nni_compress.calibration.sharing import added_up
from nni_compress.calibration.statistic import StatisticKinds
from nni_compress.calibration.survey import Site, survey
from nni_compress.calibration.targets import find_targets
from nni_compress.calibration.token_weights import token_weights
from nni_compress.execution.batches import device_of, first_tensor
from nni_compress.execution.modes import evaluating, unfused_attention
from nni_compress.execution.offloading import is_hollow
from nni_compress.execution.padding import named_arguments, real_indices
from nni_compress.execution.ranks import Ranks
from nni_compress.execution.sharding import is_sharded
from nni_compress.execution.tensors import TensorRef
from nni_compress.execution.watching import hooked
from nni_compress.layers.adapter import adapter_for
from nni_compress.layers.calls import LayerCall, LayerInput, ModuleCall
from nni_compress.layers.experts import ExpertsAdapter, is_output_of_experts
from nni_compress.layers.weight import LayerWeight
from nni_compress.support.progress import Progress

_Layer = TypeVar("_Layer", bound=LayerWeight)
_CHUNK_ROWS = 4096  # samples in one update: enough for fast products, and few enough for memory
# An early convolution has millions of positions, and a sample says as much. A wide layer's is cut
# to so many elements, but keeps some rows for each input.
_MOST_ROWS, _MOST_ELEMENTS, _ROWS_PER_INPUT = 1 << 16, 1 << 26, 12
_FEWER_TO_RANK = 4  # channels can be ranked from a smaller sample than a refit needs
_FOLD = 4  # one batch in this many is in the fold of a `CarefulRegression`
# The keys in a pass's notes for the arguments of the model, and for its `token_weights`.
_ARGUMENTS, _WEIGHTS = "arguments", "weights"


def calibrate_in_order(
    model: nn.Module,
    tensors: Mapping[str, TensorRef],
    kinds: StatisticKinds,
    calibration: Calibration,
    layers: Sequence[_Layer],
    substitutes: Substitutes | None,
    optional: Container[_Layer] = (),
    may_join: MayJoin | None = None,
    known_weights: list[dict[int, Tensor]] | None = None,
) -> Generator[_Layer, None, None]:
    """Yield the layers in the order in which they run, each while its `statistics` are filled in.

    Close the generator if it isn't run to its end, so that the paused passes are ended.

    Args:
        substitutes: New values of tensors, to which the caller adds after each layer. None says
            that nothing will change, so that the dense passes are the only ones needed.
        optional: Layers that are skipped, without an error, if the data doesn't reach them.
        may_join: If it agrees, layers that read one input are yielded as one `JoinedWeight`.
        known_weights: Keeps the `token_weights`, for a later call on the same model and batches.
    """
    ranks = calibration.ranks
    batches = calibration.batches_on(device_of(model))
    with evaluating(model), unfused_attention(), ExitStack() as stack:
        run_batch = partial(calibration.run, model)
        batches = in_fast_layout(at_most(MAX_BATCHES, batches, run_batch), run_batch)
        sites = survey(model, partial(calibration.run, batch=batches[0]))
        batches = list(calibration.with_batches(batches).own_share().batches)
        runs = [partial(run_batch, batch) for batch in batches]
        # If batches take different branches, we serve their layers in the model's own order.
        by_ref = {layer.ref: layer for layer in layers}
        waiting = {id(ref.tensor): by_ref[ref] for ref in tensors.values() if ref in by_ref}
        bar = stack.enter_context(Progress("calibrating", len(waiting), "layer"))

        # A layer that runs several times needs the data of all its calls, so it can't wait at the
        # first. Such layers go first, with statistics from the unchanged model.
        repeated = [waiting.pop(key) for key in list(waiting) if sites[key].calls > 1]
        if repeated:
            calibrate(model, repeated, kinds, calibration.with_batches(batches), ranks)
        for layer in repeated:
            yield layer
            layer.statistics = {}
            bar.advance()

        if may_join is not None:
            waiting = cast("dict[int, _Layer]", join_layers(waiting, sites, may_join))
        examples = [kind(each) for kind in kinds.values() for each in layers[:1]]
        needs_targets = any(takes_targets(each) or isinstance(each, ExpertUse) for each in examples)
        changed = [Pass(run, waiting, {} if substitutes is None else substitutes) for run in runs]
        is_careful = any(isinstance(each, CarefulRegression) for each in examples)
        pooled = {key for key, site in sites.items() if site.is_pooled and not site.is_routed}
        # A backward pass would hold all the weights at once.
        is_whole = not any(is_sharded(each) or is_hollow(each) for each in model.parameters())
        if is_careful and is_whole and not pooled.isdisjoint(waiting):
            if known_weights is None:
                known_weights, pooled = [], pooled & waiting.keys()
            if not known_weights:
                known_weights += [token_weights(run, pooled, n) for n, run in enumerate(runs)]
            for each, weights in zip(changed, known_weights, strict=True):
                each.notes[_WEIGHTS] = weights
        dense: Sequence[Pass | None] = [None] * len(runs)
        if substitutes is None:
            dense = changed
        elif needs_targets:
            dense = [Pass(run, waiting, None) for run in runs]
        if substitutes is None or not needs_targets:
            sites.update({key: site.without_shortcut() for key, site in sites.items()})
        passes = list(dict.fromkeys(filter(None, [*changed, *dense])))
        stack.enter_context(hooked([model], _note_arguments))
        shortcuts = [module for key in waiting if (module := sites[key].shortcut) is not None]
        stack.enter_context(hooked(shortcuts, _note_input, goes_first=True))
        hiding = (each.module for each in waiting.values() if adapter_for(each.module).hides_calls)
        stack.enter_context(hooked(hiding, partial(_announce, waiting), partial(_pass_by, waiting)))
        for each, batch in zip(changed, batches, strict=True):
            each.notes[_ARGUMENTS] = dict(batch) if isinstance(batch, Mapping) else {}
        for each in passes:
            stack.callback(each.abandon)

        ready = passes
        while waiting:
            with torch.no_grad():
                for each in ready:
                    each.advance()
            if (key := _first_reached(list(waiting), changed, ranks)) is None:
                left = (part for each in waiting.values() for part in parts_of(each))
                if missing := [each.label for each in left if each not in optional]:
                    raise unreached_error(missing)
                return
            layer, site = waiting.pop(key), sites[key]
            projection = () if site.projection is None else site.projection.parameters()
            if any(id(parameter) in waiting for parameter in projection):
                site = site.without_shortcut()  # the shortcut's own layer has yet to be changed
            bar.describe(layer.label)
            pairs = [pair for pair in zip(changed, dense, strict=True) if pair[0].paused_at == key]
            _collect(model, layer, site, kinds, pairs, ranks)
            yield layer
            layer.statistics = {}
            for _ in parts_of(layer):
                bar.advance()
            ready = [each for each in passes if each.paused_at == key]
            if not any(sites[other].shortcut is site.shortcut for other in waiting):
                for each in ready:
                    each.notes.pop(site.shortcut, None)


def _first_reached(keys: Sequence[int], passes: Sequence[Pass], ranks: Ranks) -> int | None:
    """Return the first of the keys at which a pass of any rank is waiting."""
    reached = {each.paused_at for each in passes}
    own = next((index for index, key in enumerate(keys) if key in reached), len(keys))
    first = min(ranks.gather(own))
    return keys[first] if first < len(keys) else None


def _note_arguments(model: nn.Module, args: Any, kwargs: Any) -> None:
    if (running := current_pass()) is not None:
        running.notes.setdefault(_ARGUMENTS, {}).update(named_arguments(model, args, kwargs))


def _note_input(shortcut: nn.Module, args: Any, kwargs: Any) -> None:
    if (running := current_pass()) is not None:
        running.notes[shortcut] = first_tensor(args, kwargs)


def _announce(layers: Mapping[int, LayerWeight], module: nn.Module, args: Any, kwargs: Any) -> None:
    """Make a pass pause before weights that no torch function is seen to apply."""
    if (running := current_pass()) is None or running.is_dense:
        return
    adapter, arguments = adapter_for(module), running.notes.get(_ARGUMENTS, {})
    for layout in adapter.weights():
        if layer := layers.get(id(weight := getattr(module, layout.attribute))):
            call = ModuleCall(args, kwargs, None, partial(real_indices, arguments, layer.name))
            if is_output_of_experts(module, layout.attribute):
                running.notes[ROUTES] = ExpertsAdapter(module).routes(layout.attribute, call)
                received = running.notes[ROUTES].side_by_side()
            else:
                received = adapter.input_of(layout.attribute, call)
            running.on_fused(LayerCall(received, weight))
            running.notes.pop(ROUTES, None)


def _pass_by(
    layers: Mapping[int, LayerWeight], module: nn.Module, args: Any, kwargs: Any, output: Any
) -> None:
    """A dense pass pauses for those weights only afterwards, when it knows the module's output."""
    if (running := current_pass()) is not None and running.is_dense:
        running.notes[OUTPUT] = output
        for layout in adapter_for(module).weights():
            if id(weight := getattr(module, layout.attribute)) in layers:
                running.on_fused(LayerCall(LayerInput(output), weight))
        running.notes.pop(OUTPUT, None)


@torch.no_grad()
def _collect(
    model: nn.Module,
    layer: LayerWeight,
    site: Site,
    kinds: StatisticKinds,
    pairs: Sequence[tuple[Pass, Pass | None]],
    ranks: Ranks,
) -> None:
    """Fill a layer's statistics from the passes that wait at it, each with its dense twin."""
    inputs = layer.shape[1:].numel()
    enough = max(min(_MOST_ROWS, _MOST_ELEMENTS // inputs), _ROWS_PER_INPUT * inputs)
    if any(changed is dense for changed, dense in pairs):
        enough //= _FEWER_TO_RANK
    collector = Collector(
        model,
        layer,
        kinds,
        chunk_rows=_CHUNK_ROWS,
        max_positions=enough // sum(ranks.gather(len(pairs))) + 1,
        inside_attention=True,
    )

    def add(some: Iterable[tuple[Pass, Pass | None]]) -> None:
        for changed, dense in some:
            assert changed.pause is not None
            if dense is not None and isinstance(layer, JoinedWeight):
                layer.widen(dense)
            extras = partial(_extras, site, changed, dense)
            collector.add_input(changed.pause.call.input, changed.notes[_ARGUMENTS], extras)
        collector.flush()

    folded = [each for each in collector.statistics.values() if isinstance(each, CarefulRegression)]
    fold = pairs[1::_FOLD] if folded else []
    add(pair for pair in pairs if pair not in fold)
    for each in folded:
        each.start_fold()
    add(fold)
    layer.statistics = collector.statistics
    if ranks.size > 1:
        layer.statistics = {n: added_up(s, kinds[n], ranks) for n, s in layer.statistics.items()}
    for statistic in layer.statistics.values():
        if isinstance(statistic, Regression):
            statistic.site = site
    if not has_data(layer.statistics, kinds):
        raise unreached_error([layer.label])
    if is_output_of_experts(layer.module, layer.place.attribute):
        found = (mixture_samples(site, changed, dense) for changed, dense in pairs if dense)
        layer.statistics[ROUTES] = MixtureBatches(layer, list(filter(None, found)))


def _extras(site: Site, changed: Pass, dense: Pass | None, rows: Tensor) -> Extras:
    extras = {} if dense is None else find_targets(site, changed, dense, rows)
    weights = changed.notes.get(_WEIGHTS, {}).get(changed.paused_at)
    return extras if weights is None else extras | {"weights": weights[rows]}
