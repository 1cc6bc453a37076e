import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import nni_compress as nc
from tests.support import CONVS, cnn, dead_filters, default, fc, linear, mlp, named, zeros

LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (3, 5, 4), -1),
    "Conv1D": (lambda: Conv1D(6, 4), (3, 5, 4), -1),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (3, 4, 7), 1),
    "unbatched": (lambda: nn.Conv1d(4, 6, 3), (4, 7), 0),
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, groups=2), (3, 4, 5, 5), 1),
    "conv3d": (lambda: nn.Conv3d(4, 6, 2), (3, 4, 3, 3, 3), 1),
    "transposed1d": (lambda: nn.ConvTranspose1d(4, 6, 3), (3, 4, 5), 1),
    "transposed2d": (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2), (3, 4, 5, 5), 1),
    "transposed3d": (lambda: nn.ConvTranspose3d(4, 6, 2), (3, 4, 2, 2, 2), 1),
}


@pytest.mark.parametrize("masker", ["l1", "fpgm", "taylorfo", "apoz", "mean_activation"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_cut_filter_is_a_silent_output_and_the_others_are_unchanged(layer, masker):
    build, shape, axis = LAYERS[layer]
    model, inputs = named(fc=build()), torch.randn(shape)
    nn.init.normal_(model.fc.bias, std=0.1)
    before = model(inputs).movedim(axis, 0)
    pruner = nc.OneshotPruner(model, fc(0.5), masker)
    pruner.compress([inputs], loss=lambda outputs, _: outputs.square().sum())

    after, kept = model(inputs).movedim(axis, 0), pruner.masks["fc.bias"]
    assert len(pruner.wrapper("fc").weight) == 6
    assert int(kept.sum()) == 3
    assert not after[~kept].any()
    assert torch.equal(after[kept], before[kept])


def test_one_filter_always_stays():
    pruner = nc.L1FilterPruner(linear([[1], [3], [2]]), fc(1.0))
    assert dead_filters(pruner.compress().fc.weight) == [0, 2]
    assert "one filter always stays" in str(pruner.report())


def test_the_kept_filters_are_rounded_up():
    pruner = nc.L1FilterPruner(linear(torch.randn(20, 3)), fc(0.5), round_to=8)
    assert len(dead_filters(pruner.compress().fc.weight)) == 4
    assert "round_to=8" in str(pruner.report())


def test_global_ranking_compares_filters_with_their_own_layer():
    model = named(a=linear([[100], [110], [120], [1]]).fc, b=linear([[1], [1.1], [1.2], [0.1]]).fc)
    nc.L1FilterPruner(
        model, [{"op_names": ["a", "b"], "sparsity": 0.25}], global_sort=True
    ).compress()
    assert dead_filters(model.a.weight) == dead_filters(model.b.weight) == [3]


def test_global_ranking_of_weights_stays_within_an_entry():
    model = named(
        **{n: linear(torch.full((2, 2), v)).fc for n, v in zip("abc", [1, 2, 0.1], strict=True)}
    )
    config = [{"op_names": ["a", "b"], "sparsity": 0.5}, {"op_names": ["c"], "sparsity": 0.25}]
    nc.LevelPruner(model, config, global_sort=True).compress()
    assert [zeros(layer.weight) for layer in model] == [4, 0, 1]


def test_slim_leaves_a_channel_to_a_layer_of_small_scales():
    model = cnn()
    model.bn1.weight.detach().copy_(torch.arange(1, 9) * 1e-4)
    nn.init.ones_(model.bn1.bias)
    pruner = nc.SlimPruner(model, [{"op_types": ["BatchNorm2d"], "sparsity": 0.9}])
    pruner.compress()
    assert model.bn1.weight.nonzero().tolist() == model.bn1.bias.nonzero().tolist() == [[7]]
    assert zeros(model.bn1.weight) + zeros(model.bn2.weight) == 21
    assert "one filter always stays" in pruner.report().layers[0].note


def test_the_slim_penalty_acts_until_the_cut():
    model = cnn()
    model.bn1.weight.detach()[0] = -1
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    pruner = nc.SlimPruner(model, default(0), optimizer, penalty=0.25)

    def step():
        model.bn1.weight.grad = torch.zeros(8)
        optimizer.step()
        return model.bn1.weight[:2].tolist()

    assert step() == [-0.75, 0.75]
    pruner.compress()
    assert step() == [-0.75, 0.75]


@pytest.mark.parametrize(
    ("selector", "cut"), [({"op_types": ["Linear"]}, 0), ({"op_names": ["fc?"]}, 2)]
)
def test_the_last_layer_keeps_its_outputs_unless_it_is_named(selector, cut):
    pruner = nc.L1FilterPruner(model := mlp(), [selector | {"sparsity": 0.5}])
    pruner.compress()
    assert [len(dead_filters(layer.weight)) for layer in (model.fc1, model.fc2)] == [8, cut]
    assert ("name the layer" in str(pruner.report())) == (not cut)


@pytest.mark.parametrize(
    ("pruner", "entry", "message"),
    [
        (nc.L1FilterPruner, {"op_names": ["bn1"]}, "'bn1'.*has no filters"),
        (nc.SlimPruner, CONVS, "'conv1'.*no BatchNorm"),
        (nc.L1FilterPruner, CONVS | {"block_shape": [1, 4]}, "whole filters"),
    ],
)
def test_what_has_no_filters_is_refused(pruner, entry, message):
    with pytest.raises(nc.ConfigError, match=message):
        pruner(cnn(), [entry | {"sparsity": 0.5}])
