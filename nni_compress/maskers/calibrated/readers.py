"""Refitting a *reader*, a layer that has lost some of its input channels."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.problem import MIN_RIDGE, TYPICAL_ERROR, LayerProblem
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.solvers.rectified import matched_moments, rectified_ridge
from nni_compress.solvers.ridge import ridge_on_columns, ridge_on_mask, validated_ridge

_MASKED_STEPS = 30  # conjugate gradient steps, for a layer that also has single weights cut
_RELU_MACS = 1 << 33  # the most for one product in `rectified_ridge`, which takes thirteen
_CROWDED = 10  # with fewer samples than this for each input, a fit can memorise them


def refit_reader(
    reader: Wrapper, problem: LayerProblem, plan: Plan, *, is_rough: bool = False
) -> None:
    """Refit a reader's weights to the inputs that the plan keeps, and add them to the plan.

    Args:
        is_rough: Solve only once, with a guessed ridge, which is enough to judge a cut.
    """
    mask = reader.as_matrices(reader.outputs_first(reader.weight_mask & plan.kept(reader.ref)))
    keep, system = mask.any(1), (problem.hessian, problem.cross, problem.prior)
    if is_rough:  # a ridge would make a lossless cut look harmful, so only a crowded fit gets one
        ridge = problem.ridge(TYPICAL_ERROR if _is_crowded(problem, keep) else 0, _count(keep))
    else:
        ridge = best_ridge(problem, keep)
    weight = ridge_on_columns(*system, ridge, keep)
    shift: Tensor | float = 0
    if not mask.equal(keep[:, None] & mask.any(2, keepdim=True)):  # single weights are cut too
        weight = ridge_on_mask(*system, ridge, mask, start=weight, steps=_MASKED_STEPS)
    elif problem.rectified and reader.groups == 1:
        is_costly = problem.samples * _count(keep) * weight.shape[1] > _RELU_MACS
        if not (is_rough or is_costly or _is_crowded(problem, keep)):
            weight, shift = _through_relu(problem, weight, keep[0].nonzero().flatten(), ridge)
        elif problem.intercept is not None:
            weight, shift = _with_moments(problem, weight)
    plan.values.update(problem.validated(weight, mask, shift))


def best_ridge(problem: LayerProblem, keep: Tensor) -> float:
    """Return the ridge for a fit on the inputs that are flagged in `keep`.

    The problem's own formula takes the samples to be independent. But the positions of one image
    share their errors, and a wide layer can memorise those, so it may need a hundred times that
    ridge. There it is validated on whole batches.
    """
    system, inputs = (problem.hessian, problem.cross, problem.prior), _count(keep)
    if problem.fold is not None and _is_crowded(problem, keep):
        guess = problem.ridge(problem.error(problem.prior * keep[:, None]), inputs)
        return validated_ridge(*system, guess, keep, problem.fold, problem.importance, MIN_RIDGE)
    first = ridge_on_columns(*system, problem.ridge(0, inputs), keep)
    return problem.ridge(problem.error(first), inputs)


def _count(keep: Tensor) -> int:
    return int(keep.sum(1).max())


def _is_crowded(problem: LayerProblem, keep: Tensor) -> bool:
    return problem.samples < _CROWDED * _count(keep)


def _with_moments(problem: LayerProblem, weight: Tensor) -> tuple[Tensor, Tensor]:
    samples, unscaled = problem.rectified, weight[0] / problem.scale[0]
    outputs = torch.cat([each.patches @ unscaled.T for each in samples])
    gain, shift = matched_moments(
        outputs.sub_(unscaled @ problem.input_mean[0]),
        torch.cat([each.targets for each in samples]).sub_(problem.target_mean[0]),
        torch.cat([each.margins for each in samples]),
        problem.signs[0],
    )
    return weight * gain[:, None], shift


def _through_relu(
    problem: LayerProblem, weight: Tensor, columns: Tensor, ridge: float
) -> tuple[Tensor, Tensor]:
    """Run `rectified_ridge` on the kept columns, scaled and centred as the problem is."""
    samples, has_intercept = problem.rectified, problem.intercept is not None
    x = torch.cat([each.patches.index_select(1, columns) for each in samples])
    targets = torch.cat([each.targets for each in samples])
    if has_intercept:
        x -= problem.input_mean[0, columns]
        targets -= problem.target_mean[0]
    refitted, shift = rectified_ridge(
        x.div_(problem.scale[0, columns]),
        targets,
        torch.cat([each.margins for each in samples]).neg_().relu_().mul_(problem.signs[0]),
        problem.hessian[0][columns][:, columns],
        problem.prior[0][:, columns],
        ridge,
        start=weight[0][:, columns],
        has_intercept=has_intercept,
    )
    return torch.zeros_like(weight).index_copy_(2, columns, refitted[None]), shift
