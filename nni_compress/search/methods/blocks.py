"""Sparsity for speed: zeros in blocks of 1x4, and then the kernel that skips them."""

from __future__ import annotations

from functools import cache, partial

import torch
from torch import nn

from nni_compress.kernels.sparse import operators
from nni_compress.kernels.sparse.layers import is_candidate
from nni_compress.profiling.by_layer import layer_runs
from nni_compress.profiling.timing import median_seconds
from nni_compress.quantized.swapping import make_quantized
from nni_compress.quantizers.targets import find_targets
from nni_compress.runtimes import find_runtime
from nni_compress.search.methods.base import Cuts, Step, Subject, Work
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.dimensions import BLOCK, BlockDimension
from nni_compress.search.methods.pruning import Sparsity
from nni_compress.search.methods.space import weight_space
from nni_compress.sparse.compile import compile_sparse

_DENSITIES, _SECONDS = (0.1, 0.4), 0.05  # at which each shape of layer is timed, and for how long


class BlockSparsity(Sparsity):
    """What `sparsity` means for a quantised model's latency in torch."""

    saves = ("latency", "bytes")

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        goal, has_kernel = subject.goal, operators.KERNEL is not None
        is_allowed = cls.name in goal.methods and Bits.is_wanted(subject) and has_kernel
        return is_allowed and "latency" in goal.kinds and find_runtime(goal.runtime).skips_zeros

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, weight_space(subject.dense, subject.config_list, in_blocks=True))
        outputs = {run.name: run.outputs for run in layer_runs(subject.dense, subject.dummy_input)}
        dimensions, self.space.free, times_of = self.space.free, [], cache(_kernel_times)
        for each in dimensions:
            assert isinstance(each, BlockDimension)
            (layer,) = each.wrappers
            is_plain = is_candidate(layer.module) and max(getattr(layer.module, "stride", [1])) == 1
            if is_plain and layer.ref.tensor.is_cpu and layer.name in outputs:
                rows, inputs = layer.shape[0], layer.shape[1:].numel()
                each.times = times_of(rows, inputs, max(1, outputs[layer.name] // rows))
                if len(each.choices(None, 1)) > 1:
                    self.space.free.append(each)


@torch.no_grad()
def _kernel_times(rows: int, inputs: int, tokens: int) -> tuple[float, float]:
    """Time random layers of this shape, and return a `BlockDimension`'s `times`."""
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")

    def layer_with(density: float) -> nn.Module:
        layer: nn.Module = nn.utils.skip_init(
            nn.Linear, inputs, rows, bias=False, dtype=torch.float32
        )
        (target,) = find_targets(layer, [])
        target.set_mode(activations="dynamic", is_sparse=density < 1)
        kept = (random(rows, inputs) < density)[:, torch.arange(inputs) // BLOCK[1]]
        return make_quantized(layer, {"weight": target.quantized(kept.float(), random(rows, 1))})

    x = random(tokens, inputs)
    calls = [partial(layer_with(density), x) for density in (1, *_DENSITIES)]
    dense, low, high = median_seconds(calls, _SECONDS, x.device)
    slope = max(high - low, low / 100) / dense / (_DENSITIES[1] - _DENSITIES[0])
    return low / dense - slope * _DENSITIES[0], slope


class Compilation(Step):
    """Comes after the rounding, and acts only if some blocks were cut."""

    name = "compile_sparse"

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return BlockSparsity.is_wanted(subject)

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if is_sparse := any(isinstance(each, BlockDimension) for each in cuts):
            work.model = compile_sparse(work.model, self.subject.dummy_input).model
        return is_sparse
