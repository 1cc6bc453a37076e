"""Sparsity for speed: zeros in blocks of 1x4, and then the kernel that skips them."""

from __future__ import annotations

from nni_compress.kernels.sparse import operators
from nni_compress.kernels.sparse.layers import is_candidate
from nni_compress.runtimes import find_runtime
from nni_compress.search.methods.base import Cuts, Step, Subject, Work
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.dimensions import BlockDimension
from nni_compress.search.methods.pruning import Sparsity
from nni_compress.search.methods.space import weight_space
from nni_compress.sparse.compile import compile_sparse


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
        self.space.free = [
            each
            for each in self.space.free
            for layer in each.wrappers
            if is_candidate(layer.module)
            and max(getattr(layer.module, "stride", [1])) == 1
            and layer.ref.tensor.is_cpu
            and len(each.choices(None, 1)) > 1
        ]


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
