"""SparseGPT: one sweep over the columns, in which later weights make up for each cut."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nni_compress.calibration.regression import Hessian, matrices
from nni_compress.config.entries import parse_pattern
from nni_compress.config.schedules import cut_count
from nni_compress.layers.weight import Wrapper
from nni_compress.maskers.calibrated.base import RefittingMasker, cut_lowest, finite_sums, stored
from nni_compress.maskers.calibrated.least_squares import damped_inverse
from nni_compress.maskers.plan import Plan
from nni_compress.maskers.registry import register_masker
from nni_compress.maskers.selection import Candidates, Source, select, select_in_rows

_BLOCK = 128  # columns whose mask is chosen, and whose updates are applied, together
_DAMPING = 0.01  # of the mean diagonal

# From the saliencies of some columns, and the index of the first, to their mask.
Choose = Callable[[Tensor, int], Tensor]


def sweep(weight: Tensor, factor: Tensor, choose: Choose, every: int) -> tuple[Tensor, Tensor]:
    """The updated weights and their mask, both `[groups, outputs, inputs]`.

    Args:
        factor: The upper Cholesky factor of the inverse Hessian.
        every: For how many columns at a time `choose` is asked.
    """
    columns = weight.mT.contiguous()  # so that each column is a contiguous row
    keep = torch.ones_like(columns, dtype=torch.bool)
    pivots = factor.diagonal(dim1=1, dim2=2)[..., None]
    size, block = columns.shape[1], max(1, _BLOCK // every) * every
    for start in range(0, size, block):
        stop = min(start + block, size)
        errors = torch.zeros_like(columns[:, start:stop])
        for index in range(start, stop):
            if index % every == 0:
                span = slice(index, index + every)
                keep[:, span] = choose((columns[:, span] / pivots[:, span]).square().mT, index).mT
            error = errors[:, index - start] = (
                columns[:, index] * ~keep[:, index] / pivots[:, index]
            )
            columns[:, index:stop].addcmul_(
                factor[:, index, index:stop, None], error[:, None], value=-1
            )
        columns[:, stop:] -= factor[:, start:stop, stop:].mT @ errors
    return (columns * keep).mT, keep.mT


@register_masker("sparsegpt")
class SparseGPTMasker(RefittingMasker):
    """Cuts the lowest `w^2 / [H^-1]_jj` and updates the rest (Frantar and Alistarh, 2023).

    As in the paper, the mask is chosen during the sweep. With blocks, earlier cuts, or an N:M
    pattern that is only partly reached, it is chosen before.
    """

    statistics = {"inputs": Hessian}

    def score(self, wrapper: Wrapper) -> Tensor:
        weight, inverse = self._problem(wrapper)
        return (weight.square() / inverse.diagonal(dim1=1, dim2=2)[:, None]).view(wrapper.shape)

    def _problem(self, wrapper: Wrapper) -> tuple[Tensor, Tensor]:
        gram = finite_sums(wrapper, "inputs")["gram"]
        diagonal = gram.diagonal(dim1=1, dim2=2)
        scale = diagonal.mean(1).clamp(min=torch.finfo(gram.dtype).tiny)
        inverse = damped_inverse(gram / scale[:, None, None], _DAMPING)
        return matrices(wrapper, wrapper.weight).to(gram).contiguous(), inverse

    def _solve(self, wrapper: Wrapper, sparsity: float) -> Plan:
        weight, inverse = self._problem(wrapper)
        # With input channels last, the M weights of a convolution's pattern are neighbours.
        order = torch.arange(weight.shape[2], device=weight.device)
        if "pattern" in wrapper.config and len(wrapper.shape) > 2:
            order = order.view(wrapper.shape[1], -1).T.flatten()
            inverse = inverse[:, order][:, :, order]
        factor = torch.linalg.cholesky(inverse, upper=True)
        values, keep = sweep(weight[..., order], factor, *self._chooser(wrapper, sparsity, order))
        back = order.argsort()
        plan, _ = cut_lowest(wrapper, keep[..., back].float(), sparsity)
        plan.values[wrapper.ref] = stored(wrapper, values[..., back])
        return plan

    def _chooser(self, wrapper: Wrapper, sparsity: float, order: Tensor) -> tuple[Choose, int]:
        config, is_fresh = wrapper.config, wrapper.kept is None
        if is_fresh and "pattern" in config:
            stay, width = parse_pattern(config["pattern"])
            if sparsity >= (width - stay) / width:
                return lambda s, _: select_in_rows(s.reshape(-1, width), width - stay).view(
                    s.shape
                ), width
        elif is_fresh and "block_shape" not in config:

            def lowest(saliency: Tensor, start: int) -> Tensor:
                before = start * len(wrapper.weight)  # counts add up to exactly the layer's
                count = cut_count(before + saliency.numel(), sparsity) - cut_count(before, sparsity)
                source = Source(saliency.numel(), lambda: Candidates(saliency.flatten()))
                return next(select([source], count)).view(saliency.shape)

            return lowest, _BLOCK
        fixed = cut_lowest(wrapper, matrices(wrapper, self.score(wrapper)), sparsity)[1][..., order]
        return lambda _, start: fixed[..., start : start + _BLOCK], _BLOCK
