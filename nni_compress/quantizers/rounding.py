"""Taking a model's layers past a rounder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from nni_compress.calibration.collector import has_data
from nni_compress.calibration.data import Calibration, evenly_spaced
from nni_compress.calibration.hook_stream import calibrate
from nni_compress.calibration.joining import JoinedWeight, parts_of
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.errors import ConfigError
from nni_compress.execution.precision import full_precision
from nni_compress.execution.tensors import TensorRef, index_tensors
from nni_compress.layers.weight import LayerWeight
from nni_compress.quantized.weight import QuantizedWeight
from nni_compress.quantizers.ranges import halves_of
from nni_compress.quantizers.targets import Target
from nni_compress.rounders.base import Rounded, WeightRounder
from nni_compress.rounders.gptq import GPTQRounder
from nni_compress.rounders.head import HeadRounder
from nni_compress.rounders.nearest import NearestRounder
from nni_compress.rounders.refit import RefitRounder
from nni_compress.support.progress import progress

Heads = Mapping[str, dict[str, Any]]  # the statistics for the `HeadRounder`, by the weight's name
_HEAD_BATCHES = 3
_JOINING = (GPTQRounder, RefitRounder)  # a rounder of the user's gets each layer by itself


def measure_heads(dense: nn.Module, targets: Sequence[Target], data: Calibration) -> Heads:
    """Run the whole model for these, since a tied head is rounded before any block."""
    layers = [target.layer for target in targets if target.is_narrow_head and target.has_room]
    if layers:
        some = data.with_batches(evenly_spaced(list(data.batches), _HEAD_BATCHES))
        calibrate(dense, layers, HeadRounder.statistics, some, must_reach=False)
    reached = (layer for layer in layers if has_data(layer.statistics, HeadRounder.statistics))
    return {layer.tensor_fqn: layer.statistics for layer in reached}


def round_weights(
    model: nn.Module,
    targets: Sequence[Target],
    rounder: WeightRounder,
    calibration: Calibration | None,
    heads: Heads,
) -> dict[str, QuantizedWeight]:
    """Return each target's quantised weight by name, and correct the model's biases in place.

    A rounder that needs statistics can't have them for a table or its head, a tied weight, a
    layer whose statistics would dwarf it, or one that the data never reaches. Those are
    rounded to the nearest, except for the `heads`.
    """
    by_layer = {target.layer: target for target in targets}
    means = {target: _input_means(target) for target in targets} if calibration else {}
    weights: dict[str, QuantizedWeight] = {}
    biases: dict[TensorRef, Tensor] = {}
    substitutes = _Substitutes()

    def take(target: Target, rounder: WeightRounder, layer: LayerWeight | None = None) -> None:
        """`layer` may be a `JoinedWeight`, whose first part is the target's."""
        layer = layer or target.layer
        codes, scales, new_biases = _round(replace(target, layer=layer), rounder, means.get(target))
        parts = [(target, codes, scales)]
        if isinstance(layer, JoinedWeight):
            own = (by_layer[part] for part in layer.parts)
            parts = list(zip(own, layer.split(codes), layer.split(scales), strict=True))
            new_biases = layer.split_biases(new_biases)
        new = {part.layer: part.quantized(codes, scales.clone()) for part, codes, scales in parts}
        weights.update({each.tensor_fqn: weight for each, weight in new.items()})
        biases.update(new_biases)
        substitutes.add(new, new_biases)

    def may_join(*layers: LayerWeight) -> bool:
        return type(rounder) in _JOINING and _have_one_grid(*(by_layer[each] for each in layers))

    solved = [each.layer for each in targets if each.is_solvable and rounder.statistics]
    plain = NearestRounder() if rounder.statistics else rounder
    for target in progress([t for t in targets if t.layer not in solved], "rounding", "layer"):
        if rounder.statistics and target.layer.is_matrix and not target.has_room:
            target.reasons.append("rounded to the nearest, having too many inputs for each output")
        target.layer.statistics = heads.get(target.layer.tensor_fqn, target.layer.statistics)
        take(target, HeadRounder() if target.layer.tensor_fqn in heads else plain)
    if solved:
        assert calibration is not None
        own = {place.name: layer.ref for layer in solved for place in layer.ref.places}
        tensors, kinds = index_tensors(model) | own, rounder.statistics
        stream = calibrate_in_order(
            model, tensors, kinds, calibration, solved, substitutes, solved, may_join
        )
        with closing(stream):
            for layer in stream:
                take(by_layer[parts_of(layer)[0]], rounder, layer)
    for target in _missing(targets, weights):
        take(target, plain)
    for ref, value in biases.items():
        ref.tensor.data = value.to(ref.tensor)  # its old memory may be the user's model's
    return weights


class _Substitutes:
    """What the layers that are still to be solved must see of those that are rounded.

    A weight is expanded when a pass first reads it, and forgotten when the next is rounded.
    """

    def __init__(self) -> None:
        self._weights: dict[int, QuantizedWeight] = {}
        self._biases: dict[int, Tensor] = {}
        self._expanded: dict[int, Tensor] = {}

    def add(
        self, weights: Mapping[LayerWeight, QuantizedWeight], biases: Mapping[TensorRef, Tensor]
    ) -> None:
        self._weights |= {id(layer.ref.tensor): weight for layer, weight in weights.items()}
        self._biases |= {id(ref.tensor): value for ref, value in biases.items()}
        self._expanded = {}

    def __contains__(self, key: int) -> bool:
        return key in self._weights or key in self._biases

    def get(self, key: int, default: Tensor) -> Tensor:
        if key in self._weights and key not in self._expanded:
            self._expanded[key] = self._weights[key].dequantized()
        return self._expanded.get(key, self._biases.get(key, default))


def _have_one_grid(first: Target, second: Target) -> bool:
    if first.smoothing is None or second.smoothing is None:
        are_smoothed_alike = first.smoothing is second.smoothing
    else:
        are_smoothed_alike = first.smoothing.equal(second.smoothing)
    are_rounding_alike = (first.mode.activations is None) == (second.mode.activations is None)
    return first.format == second.format and are_smoothed_alike and are_rounding_alike


def _missing(targets: Sequence[Target], done: dict[str, QuantizedWeight]) -> Iterator[Target]:
    for target in targets:
        if target.layer.tensor_fqn not in done:
            target.reasons.append("rounded to the nearest, for lack of data")
            yield target


def _input_means(target: Target) -> Tensor | None:
    """Return each input channel's mean in both halves of the data, if a bias can be corrected."""
    layer, halves = target.layer, halves_of(target.layer)
    is_transposed = getattr(layer.module, "transposed", False)  # not every tap meets a pixel there
    if layer.bias_ref is None or layer.bias_ref.is_tied or is_transposed or len(halves) < 2:
        return None
    return torch.stack([each["total"] / each["samples"] for each in halves], 1).float()


def _mean_error(layer: LayerWeight, lost: Tensor, means: Tensor) -> Tensor:
    """Return the mean error of each output, or zeros if one half's wouldn't help the other half."""
    lost = layer.as_matrices(lost.view(*layer.shape[:2], -1).sum(2))
    first, second = (lost @ means.view(layer.groups, -1, 2)).flatten(0, 1).T
    is_shared = (first - second).norm() < first.norm().minimum(second.norm())
    return torch.where(is_shared, (first + second) / 2, 0)


@torch.no_grad()
def _round(
    target: Target, rounder: WeightRounder, means: Tensor | None
) -> tuple[Tensor, Tensor, dict[TensorRef, Tensor]]:
    layer, matrix, grid = target.layer, target.matrix(), target.grid()
    with full_precision(matrix.device):
        codes, scales, biases = Rounded(*rounder.round(matrix.clone(), grid, layer))
        shape = len(matrix), *grid.scales(matrix[:1]).shape[1:]
        if (codes.shape, scales.shape) != (matrix.shape, shape):
            raise ConfigError(
                f"for {layer.label!r}, {type(rounder).__name__} must return integers of "
                f"{list(matrix.shape)} and scales of {list(shape)}, and not "
                f"{list(codes.shape)} and {list(scales.shape)}"
            )
        if not (codes.isfinite().all() and scales.isfinite().all()):
            raise ConfigError(f"{type(rounder).__name__} gave NaN or infinity for {layer.label!r}")
        scales = scales.float()
        codes = grid.legal(codes.float(), scales, matrix)
        if biases is None and means is not None and layer.bias_ref is not None:
            shift = _mean_error(layer, matrix - grid.values(codes, scales), means)
            bias = layer.bias_ref.tensor.detach()
            biases = {layer.bias_ref: (bias + shift).to(bias)}
    return codes, scales, dict(biases or {})
