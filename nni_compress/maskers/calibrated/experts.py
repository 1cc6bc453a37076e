"""Refitting the experts of a mixture together, so that their sum makes up for what was cut."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nni_compress.calibration.mixtures import MixtureSamples, samples_of
from nni_compress.layers.experts import ExpertsAdapter
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.solvers.mixture import Routed, mixture_ridge

_HELD_OUT = 8  # one token in this many


def refit_experts(layer: Wrapper, plan: Plan) -> None:
    """Add new values of the experts' second matrix to the plan, starting from any that it has."""
    if not (samples := samples_of(layer)):
        return
    mask = layer.as_matrices(layer.outputs_first(layer.weight_mask & plan.kept(layer.ref)))
    weight = layer.as_matrices(layer.outputs_first(plan.result(layer.ref))).float()
    tokens = _joined(samples, mask.any(1))
    residuals = tokens.residuals - tokens.outputs(weight)
    if (bias := ExpertsAdapter(layer.module).bias(layer.place.attribute)) is not None:
        gates = _joined_gates(samples)
        residuals -= tokens._replace(inputs=gates).outputs(bias[..., None])
    # A few tokens, such as a text's first, are far larger than the others, and would decide all.
    sizes = torch.cat([each.sizes for each in samples])
    scales = 1 / sizes.clamp(min=sizes.median().clamp(min=1e-20))[:, None]
    inputs = [x * scales[rows] for rows, x in zip(tokens.rows, tokens.inputs, strict=True)]
    tokens = Routed(tokens.rows, inputs, residuals * scales * mask.any(2).any(0))
    count = len(residuals) // _HELD_OUT
    change = mixture_ridge(_part(tokens, count, len(residuals)), _part(tokens, 0, count))
    plan.values[layer.ref] = layer.as_parameter(weight + change * mask)


def _joined(samples: Sequence[MixtureSamples], columns: Tensor) -> Routed:
    starts = torch.tensor([0, *(len(each.targets) for each in samples)]).cumsum(0).tolist()
    rows, inputs = [], []
    for expert, is_kept in enumerate(columns):
        shifted = (
            each.routes.rows[expert] + start for each, start in zip(samples, starts, strict=False)
        )
        rows.append(torch.cat(list(shifted)))
        inputs.append(torch.cat([each.routes.inputs[expert] for each in samples]).float() * is_kept)
    return Routed(rows, inputs, torch.cat([each.targets for each in samples]))


def _joined_gates(samples: Sequence[MixtureSamples]) -> list[Tensor]:
    by_expert = zip(*(each.routes.gates for each in samples), strict=True)
    return [torch.cat(gates).float() for gates in by_expert]


def _part(tokens: Routed, start: int, stop: int) -> Routed:
    flags = [(start <= rows) & (rows < stop) for rows in tokens.rows]
    return Routed(
        [rows[inside] - start for rows, inside in zip(tokens.rows, flags, strict=True)],
        [x[inside] for x, inside in zip(tokens.inputs, flags, strict=True)],
        tokens.residuals[start:stop],
    )
