"""SparseGPT, which prunes column by column and updates later columns to compensate."""

from __future__ import annotations

import torch
from torch import Tensor

from nni_compress.calibration.held_out import HeldOut, trusted_share
from nni_compress.calibration.regression import Hessian, split_hessian
from nni_compress.config.entries import parse_pattern
from nni_compress.config.schedules import cut_count
from nni_compress.maskers.calibrated.base import RefittingMasker, cut_lowest
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.selection import Candidates, Source, select, select_in_rows
from nni_compress.maskers.wrapper import Wrapper
from nni_compress.solvers.linalg import damped_inverse
from nni_compress.solvers.obs import BLOCK_COLUMNS, ChooseMask, obs_update

_DAMPING = 0.01  # as a fraction of the mean of the Hessian's diagonal


@register_masker("sparsegpt")
class SparseGPTMasker(RefittingMasker):
    """Cuts the lowest `w^2 / [H^-1]_jj` and updates the rest (Frantar and Alistarh, 2023).

    As in the paper, the mask is chosen during the pass. With blocks, earlier cuts, or an N:M
    pattern that is only partly reached, it is chosen beforehand from `score`.
    """

    statistics = {"inputs": Hessian}

    def score(self, wrapper: Wrapper) -> Tensor:
        weight, inverse, _ = self._problem(wrapper)
        return (weight.square() / inverse.diagonal(dim1=1, dim2=2)[:, None]).view(wrapper.shape)

    def _problem(self, wrapper: Wrapper) -> tuple[Tensor, Tensor, HeldOut]:
        """Return the weight as matrices, the inverse of the damped Hessian, and other samples."""
        hessian, held_out = split_hessian(wrapper, "inputs")
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        scale = diagonal.mean(1).clamp(min=torch.finfo(hessian.dtype).tiny)
        inverse = damped_inverse(hessian / scale[:, None, None], _DAMPING)
        return wrapper.as_matrices(wrapper.weight).to(hessian).contiguous(), inverse, held_out

    def solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        weight, inverse, held_out = self._problem(wrapper)
        # With input channels last, the M weights of a convolution's pattern are neighbours.
        order = torch.arange(weight.shape[2], device=weight.device)
        if "pattern" in wrapper.config and len(wrapper.shape) > 2:
            order = order.view(wrapper.shape[1], -1).T.flatten()
            inverse = inverse[:, order][:, :, order]
        factor = torch.linalg.cholesky(inverse, upper=True)
        values, keep = obs_update(
            weight[..., order], factor, *self._chooser(wrapper, sparsity, order)
        )
        back = order.argsort()
        plan, mask = cut_lowest(wrapper, keep[..., back].float(), sparsity)
        updated, plain = values[..., back], weight * mask
        share = trusted_share(held_out.errors(updated), held_out.errors(plain))
        plan.values[wrapper.ref] = wrapper.as_parameter(plain.lerp(updated, share[:, None, None]))
        return plan

    def _chooser(self, wrapper: Wrapper, sparsity: float, order: Tensor) -> tuple[ChooseMask, int]:
        """Return the `choose_mask` and `every` arguments for `obs_update`."""
        config = wrapper.config
        can_adapt = wrapper.kept is None and not self.has_new_score(SparseGPTMasker)
        if can_adapt and "pattern" in config:
            stay, width = parse_pattern(config["pattern"])
            if sparsity >= (width - stay) / width:

                def in_pattern(saliency: Tensor, start: int) -> Tensor:
                    mask = select_in_rows(saliency.reshape(-1, width), width - stay)
                    return mask.view(saliency.shape)

                return in_pattern, width
        elif can_adapt and "block_shape" not in config:

            def lowest(saliency: Tensor, start: int) -> Tensor:
                # Count from the start of the layer, so that rounding errors don't accumulate over
                # the blocks of columns.
                before = start * wrapper.shape[0]
                count = cut_count(before + saliency.numel(), sparsity) - cut_count(before, sparsity)
                source = Source(saliency.numel(), lambda: Candidates(saliency.flatten()))
                return next(select([source], count)).view(saliency.shape)

            return lowest, BLOCK_COLUMNS
        _, mask = cut_lowest(wrapper, wrapper.as_matrices(self.score(wrapper)), sparsity)
        fixed = mask[..., order]
        return lambda _, start: fixed[..., start : start + BLOCK_COLUMNS], BLOCK_COLUMNS
