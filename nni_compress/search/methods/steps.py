"""All the steps, in the order in which they are applied."""

from __future__ import annotations

from collections.abc import Sequence

from nni_compress.search.methods.base import Step
from nni_compress.search.methods.bits import Bits
from nni_compress.search.methods.blocks import BlockSparsity, Compilation
from nni_compress.search.methods.depth import Depth
from nni_compress.search.methods.distilling import Distillation
from nni_compress.search.methods.filters import Experts, Hidden, Shrinking, Width
from nni_compress.search.methods.pruning import Sparsity

# Of two with one name, the later is taken if it is wanted.
STEPS: Sequence[type[Step]] = (
    Hidden,
    Experts,
    Width,
    Shrinking,
    Depth,
    Distillation,
    Sparsity,
    BlockSparsity,
    Bits,
    Compilation,
)
# They are measured in this order, and each only if it may do better than those before it.
LIKELIEST_FIRST = [each.name for each in (Bits, Experts, Width, Sparsity, Depth, Hidden)]
