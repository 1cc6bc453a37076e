"""Making up for dropped blocks and branches, by refitting the layers after them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor, nn

from nni_compress.calibration.data import Calibration
from nni_compress.calibration.problem import CAREFUL_STATISTICS, build_problem
from nni_compress.calibration.regression import has_room_for_hessian
from nni_compress.calibration.sequential import calibrate_in_order
from nni_compress.calibration.survey import survey
from nni_compress.execution.batches import device_of
from nni_compress.execution.precision import full_precision
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.blocks import is_inside
from nni_compress.layers.weight import LayerWeight
from nni_compress.maskers.calibrated.readers import best_ridge
from nni_compress.maskers.plan import Plan
from nni_compress.solvers.ridge import ridge_on_columns, ridge_on_mask
from nni_compress.surgery.depth import Part, skipping

_STEPS_ON_MASK = 30


@torch.no_grad()
def compensating_plan(
    model: nn.Module, parts: Sequence[Part], calibration: Calibration, most: int | None = None
) -> Plan:
    """Return the plan in which the layers that add to the residual stream make up for the parts.

    Args:
        most: Refit only so many, the first after the gap.
    """
    tensors, gone = index_tensors(model), [part.name for part in parts]
    batch = calibration.batches_on(device_of(model))[0]
    sites = survey(model, partial(calibration.run, batch=batch))
    refs = {id(ref.tensor): ref for ref in tensors.values()}
    layers, is_after_gap = [], False
    for ref, site in ((refs[key], site) for key, site in sites.items() if key in refs):
        if is_inside(ref.name, gone):
            is_after_gap = True
        elif is_after_gap and site.shortcut is not None and not ref.is_tied:
            layer = LayerWeight.at(ref.places[0], tensors, {})
            layers += [layer] if layer and has_room_for_hessian(layer) else []
    plan, values, layers = Plan(), dict[int, Tensor](), layers[:most]
    if not layers:
        return plan
    stream = calibrate_in_order(
        model, tensors, CAREFUL_STATISTICS, calibration, layers, values, layers
    )
    with skipping(model, parts), full_precision(device_of(model)), closing(stream):
        for layer in stream:
            problem = build_problem(layer)
            system, kept = (problem.hessian, problem.cross, problem.prior), problem.prior != 0
            ridge = best_ridge(problem, kept.any(1))
            weight = ridge_on_columns(*system, ridge, kept.any(1))
            if not kept.all():  # zeros stay zeros
                weight = ridge_on_mask(*system, ridge, kept, start=weight, steps=_STEPS_ON_MASK)
            plan.values.update(new := problem.validated(weight, kept))
            values.update({id(ref.tensor): value for ref, value in new.items()})
    return plan
