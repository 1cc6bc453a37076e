import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.surgery.edits import (
    DropModule,
    ReplaceModule,
    ResizeTensor,
    SetAttribute,
    Surgery,
)


class Stack(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.depth = depth
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(depth)
        )
        self.norm = nn.LayerNorm(4)

    def forward(self, x):
        for index in range(self.depth):
            x = x + self.blocks[index](x)
        return self.norm(x)


def shallower(model):
    drops = [DropModule(name) for name in ("blocks.2.1", "blocks.1", "blocks.2", "norm")]
    return Surgery([*drops, SetAttribute("depth", 2)]).on_copy(model)


def test_drops_renumber_lists_and_leave_an_identity_elsewhere():
    model, x = Stack(), torch.randn(3, 4)
    expected = x + model.blocks[0](x)
    expected = expected + model.blocks[2][2](model.blocks[2][0](expected))
    assert torch.equal(shallower(model)(x), expected)
    assert len(model.blocks) == model.depth == 4


@pytest.mark.parametrize("depth", [4, 2], ids=["built dense", "built shallow"])
def test_drops_are_saved_and_loaded(tmp_path, depth):
    small, x = shallower(Stack()), torch.randn(3, 4)
    nc.save(small, tmp_path / "first")
    nc.save(nc.load(Stack(depth), tmp_path / "first"), tmp_path / "second")
    assert torch.equal(nc.load(Stack(), tmp_path / "second")(x), small(x))


def test_a_refused_file_drops_nothing(tmp_path):
    nc.save(shallower(Stack()), tmp_path / "file")
    model = Stack()
    model.extra = nn.Linear(1, 1)
    model.blocks[0][0] = nn.Linear(4, 5)
    before = str(model)
    with pytest.raises(nc.ConfigError, match="another architecture"):
        nc.load(model, tmp_path / "file")
    assert str(model) == before


def test_a_resize_after_a_drop_shares_no_tensor_with_the_original():
    model = Stack()
    edits = [DropModule("blocks.0"), ResizeTensor("blocks.1.0.bias", torch.zeros(4))]
    copy = Surgery(edits).on_copy(model)
    assert set(map(id, copy.parameters())).isdisjoint(map(id, model.parameters()))


def test_a_resized_tensor_stays_tied_and_its_layers_follow():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    Surgery([ResizeTensor("1.weight", torch.ones(2, 2))]).in_place(model)
    assert model[0].weight is model[1].weight
    assert [(layer.in_features, layer.out_features) for layer in model] == [(2, 2), (2, 2)]


def test_a_module_is_replaced_under_all_its_names_and_at_the_root():
    shared, first, second = nn.ReLU(), nn.Tanh(), nn.GELU()
    model = nn.Sequential(shared, nn.Sequential(shared))
    Surgery([ReplaceModule("0", first), ReplaceModule("1.0", second)]).in_place(model)
    assert model[0] is model[1][0] is second
    assert Surgery([ReplaceModule("", first)]).in_place(model) is first


def test_an_optimizer_that_holds_a_dropped_module_refuses_to_step():
    model = Stack()
    optimizer = torch.optim.SGD(model.parameters())
    Surgery([DropModule("norm")]).in_place(model)
    with pytest.raises(RuntimeError, match="make a new one"):
        optimizer.step()
