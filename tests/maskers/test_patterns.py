import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import nni_compress as nc
from tests.support import batches, fc, linear, mlp, named, sgd, train, zeros


@pytest.mark.parametrize("masker", ["level", "random"])
@pytest.mark.parametrize(
    ("pattern", "kept", "width"), [("2:4", 2, 4), ("1:4", 1, 4), ("3:8", 3, 8)]
)
@pytest.mark.parametrize(
    ("build", "input_axis"),
    [
        (lambda: nn.Linear(16, 5), 1),
        (lambda: Conv1D(5, 16), 0),
        (lambda: nn.Conv2d(16, 5, 3), 1),
        (lambda: nn.ConvTranspose2d(16, 5, 3), 0),
    ],
)
def test_n_of_m_consecutive_inputs_stay(build, input_axis, pattern, kept, width, masker):
    model = nc.OneshotPruner(named(fc=build()), fc(pattern=pattern), masker).compress()
    groups = model.fc.weight.movedim(input_axis, -1).reshape(-1, width)
    assert groups.count_nonzero(1).unique().tolist() == [kept]


@pytest.mark.parametrize("arguments", [{}, {"global_sort": True}, {"regrow": True}])
def test_agp_reaches_a_pattern_gradually(arguments):
    model = mlp()
    optimizer = sgd(model)
    config = [{"op_types": ["Linear"], "pattern": "2:4", "end_epoch": 5}]
    pruner = nc.AGPPruner(model, config, optimizer, **arguments)
    pruner.compress()
    cut = []
    for epoch in range(5):
        pruner.update_epoch(epoch)
        groups = torch.cat([mask.view(-1, 4) for mask in pruner.masks.values()])
        assert groups.sum(1).min() >= 2
        cut.append(zeros(groups))
        train(model, optimizer, batches())
    assert cut == pytest.approx([0, 55, 84, 94, 96], abs=1)
    assert zeros(model.fc1.weight) + zeros(model.fc2.weight) == 96


def test_a_layer_that_does_not_fit_is_named_with_its_exclusion():
    model = named(stem=nn.Conv2d(3, 8, 3), body=nn.Conv2d(8, 8, 3))
    with pytest.raises(nc.ConfigError) as error:
        nc.LevelPruner(model, [{"op_types": ["default"], "pattern": "2:4"}])
    assert "'stem' has 3 inputs" in str(error.value)
    assert "{'op_names': ['stem'], 'exclude': True}" in str(error.value)


@pytest.mark.parametrize(("norm", "expected"), [(1, [[3, 3, 0, 0]]), (2, [[0, 0, 5, 0.5]])])
def test_the_block_norm_decides(norm, expected):
    config = fc(0.5, block_shape=[1, 2], block_norm=norm)
    model = nc.LevelPruner(linear([[3, 3, 5, 0.5]]), config).compress()
    assert model.fc.weight.tolist() == expected


def test_edge_blocks_are_partial():
    model = linear([[5, 5, 1], [5, 5, 1], [1, 2, 9]])
    pruner = nc.LevelPruner(model, fc(0.5, block_shape=[2, 2]))
    assert pruner.compress().fc.weight.tolist() == [[5, 5, 0], [5, 5, 0], [0, 0, 9]]
    assert pruner.masks["fc.weight"].shape == (3, 3)
    assert pruner.report().layers[0].units == "2/4 blocks"


def test_blocks_of_a_convolution_lie_at_one_position_of_the_kernel():
    model = nc.LevelPruner(named(fc=nn.Conv2d(8, 6, 3)), fc(0.5, block_shape=[2, 4])).compress()
    per_block = (model.fc.weight == 0).view(3, 2, 2, 4, 9).sum((1, 3))
    assert sorted(per_block.flatten().tolist()) == [0] * 27 + [8] * 27


@pytest.mark.parametrize("zeros_per_block", [1, 3, 4])
def test_the_share_of_zeros_grows_with_the_blocks_chosen(zeros_per_block):
    model = linear(torch.randn(8, 16))
    config = fc(block_shape=[2, 2], zeros_per_block=zeros_per_block)
    pruner = nc.AGPPruner(model, config, None, schedule=lambda epoch: epoch / 4)
    pruner.compress()
    for epoch in range(5):
        pruner.update_epoch(epoch)
        assert zeros(model.fc.weight) == 128 * epoch / 4 * zeros_per_block / 4
