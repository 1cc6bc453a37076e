"""Pruning single weights by sparse regression onto the dense model's outputs."""

from __future__ import annotations

from torch import Tensor

from nni_compress.calibration.problem import STATISTICS, TYPICAL_ERROR, LayerProblem, build_problem
from nni_compress.maskers.calibrated.base import RefittingMasker, cut_lowest
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.solvers.admm import FOR_BLOCKS, FOR_WEIGHTS, admm_prune
from nni_compress.solvers.ridge import ridge_on_mask

# The budget, in multiply-accumulates, for refining a layer's weights once its mask is final.
_POLISHING_MACS = 1 << 30


@register_masker("refit")
class RefitMasker(RefittingMasker):
    """Chooses and refits each layer's weights so that it gives the dense model's outputs.

    Its inputs come from the pruned model, so it also makes up for the errors of earlier layers.
    """

    statistics = STATISTICS

    def score(self, wrapper: Wrapper) -> Tensor:
        return build_problem(wrapper).prior.abs().reshape(wrapper.shape)

    def solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        fixed = self.score(wrapper) if self.has_new_score(RefitMasker) else None
        return refit_sparse(wrapper, build_problem(wrapper), sparsity, fixed)


def refit_sparse(
    wrapper: Wrapper, problem: LayerProblem, sparsity: float, fixed_scores: Tensor | None = None
) -> Plan:
    """Return the plan with the mask and the new weights for one layer.

    Args:
        fixed_scores: Scores that decide the mask. By default the scores are recomputed from the
            weights as they are refitted.
    """
    plan, system = Plan(), (problem.hessian, problem.cross, problem.prior)

    def choose_mask(weight: Tensor, progress: float) -> Tensor:
        nonlocal plan
        if fixed_scores is None:
            scores = (weight * problem.importance[..., None]).square_()
        else:
            scores = wrapper.as_matrices(fixed_scores)
        plan, mask = cut_lowest(wrapper, scores, progress * sparsity)
        return mask

    ridge = problem.ridge(TYPICAL_ERROR * sparsity, problem.inputs)
    schedule = FOR_BLOCKS if "block_shape" in wrapper.config else FOR_WEIGHTS
    weight, mask = admm_prune(*system, ridge, choose_mask, schedule)
    steps = min(_POLISHING_MACS // (weight.numel() * problem.inputs), 4 * problem.inputs)
    if steps >= 4:  # in a large layer, the few steps that we can afford would gain nothing
        ridge = problem.ridge(problem.error(weight), problem.inputs)
        weight = ridge_on_mask(*system, ridge, mask, start=weight, steps=steps)
    plan.values.update(problem.validated(weight, mask))
    return plan
