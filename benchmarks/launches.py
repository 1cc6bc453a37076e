"""What `refit` would ask of a GPU for one block of an 8B Llama, counted on the CPU.

python benchmarks/launches.py [--shrunk N]

A launch is a call of an operator that isn't a view, or one replay of a graph. A wait is an operator
whose result the host needs; those on tensors that would stay on the host count too. The batches
are short, so the statistics take fewer products than with real ones.
"""

import argparse
import warnings
from collections import Counter
from unittest import mock

import torch
from gpu import block, refit
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from nni_compress.execution import graphs
from nni_compress.quantizers import rounding

WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts["launches"] += not func.is_view
        is_lookup = func is torch.ops.aten.index.Tensor  # it waits only for a mask
        is_lookup = is_lookup and all(i is None or i.dtype != torch.bool for i in args[1])
        self.counts["waits"] += bool(WAITS.intersection(func.tags)) and not is_lookup
        return func(*args, **(kwargs or {}))

    def record(self, run, device):
        def replay():
            self.counts["launches"] += 1
            with _disable_current_modes():
                return run()

        return replay


def count(shrunk, *, joins, captures):
    model, batches = block(shrunk), list(torch.randint(64, (32, 1, 16)))
    with (
        Counting() as counting,
        mock.patch.multiple(graphs, can_capture=lambda _: captures, record=counting.record),
        mock.patch.object(rounding, "_JOINING", rounding._JOINING if joins else ()),  # noqa: SLF001
    ):
        refit(model, batches)
    return dict(counting.counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrunk", type=int, default=1, help="divide the widths by this")
    shrunk = parser.parse_args().shrunk
    warnings.simplefilter("ignore")
    print("as on a GPU:", count(shrunk, joins=True, captures=True), flush=True)
    print("each layer alone, and no graph:", count(shrunk, joins=False, captures=False))
