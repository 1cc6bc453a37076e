import torch
from torch import nn

import nni_compress as nc
from tests import zoo

EVERYTHING = ["default", "LSTM", "GRU"]


class Net(nn.Module):
    """A model from a function and its layers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def assert_computes_the_same(small, masked, inputs, tolerance=1e-5):
    with torch.no_grad():
        expected, spread = zoo.run(masked.eval(), inputs), 10 * tolerance
        assert (expected[0] - expected[1]).abs().max() > spread * expected.abs().max(), (
            "is constant"
        )
        assert zoo.relative_error(zoo.run(small.eval(), inputs), expected) <= tolerance


def prune_and_shrink(model, shape, sparsity=0.5, *, select=None, coupled=True, **arguments):
    """Prune, shrink, and compare on a batch of another size. Returns the result of `shrink`."""
    zoo.enliven(model, torch.randn(16, *shape))
    dummy_input = torch.randn(2, *shape)
    entry = ({"op_names": select} if select else {"op_types": EVERYTHING}) | {"sparsity": sparsity}
    arguments |= {"dummy_input": dummy_input if coupled else None}
    nc.OneshotPruner(model, [entry], arguments.pop("masker", "l1"), **arguments).compress()
    result = nc.shrink(model, dummy_input)
    assert_computes_the_same(result.model, model, torch.randn(5, *shape))
    return result


def widths(model):
    """The inputs and outputs that each convolution and linear layer says it has."""
    names = [("in_channels", "out_channels"), ("in_features", "out_features")]
    return [
        (getattr(m, i), getattr(m, o)) for m in model.modules() for i, o in names if hasattr(m, i)
    ]
