"""A masker of your own. `own_masker.yaml` uses it by name."""

import torch
from torch import nn

from nni_compress import OneshotPruner, Statistic, StructuredWeightMasker, register_masker


class Moments(Statistic):
    observes = "normalized_outputs"

    def update(self, outputs):  # [samples, channels]
        active = outputs.relu()
        self.add(total=active.sum(0), squares=active.square().sum(0), samples=len(active))


@register_masker("variance")
class VarianceMasker(StructuredWeightMasker):
    """A filter whose activation hardly varies tells the next layer little."""

    statistics = {"moments": Moments}

    def score(self, wrapper):
        sums = wrapper.statistics["moments"]
        return sums["squares"] / sums["samples"] - (sums["total"] / sums["samples"]) ** 2


if __name__ == "__main__":
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3))
    pruner = OneshotPruner(model, [{"op_names": ["0"], "sparsity": 0.5}], "variance")
    pruner.compress(calibration=[torch.randn(8, 3, 16, 16) for _ in range(4)])
    print(pruner.report())
