import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nni_compress.kernels.sparse.layers import SparseLayer

EDITS = [
    "layer.weight.mul_(3)",
    "layer.weight *= 3",
    "layer.weight[0] = 1",
    "layer.weight.T[0].zero_()",
    "layer.weight.data.add_(1)",
    "layer.weight.detach().copy_(torch.ones(4, 8))",
    "layer.weight.data = torch.ones(4, 8)",
    "torch.nn.init.normal_(layer.weight)",
    "torch.mul(layer.weight, 2, out=layer.weight)",
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_would_be_lost_raises(edit):
    with pytest.raises(RuntimeError, match="would be lost.*load_state_dict"):
        exec(edit, {"layer": SparseLayer(nn.Linear(8, 4)), "torch": torch})


def test_reading_gives_plain_tensors_and_the_remedy_works():
    dense, x = nn.Linear(8, 4), torch.randn(2, 8)
    layer = SparseLayer(dense)
    assert type(F.linear(x, layer.weight)) is torch.Tensor
    layer.load_state_dict({"weight": layer.weight.clone().mul_(3)}, strict=False)
    torch.testing.assert_close(layer(x), F.linear(x, 3 * dense.weight, dense.bias))
