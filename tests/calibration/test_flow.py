"""What one run shows of the operations around each layer."""

import weakref

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from nni_compress.calibration.flow import Flow
from nni_compress.calibration.survey import survey
from tests.surgery.support import Net


def test_no_activation_outlives_the_run():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), []
    model[1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[-1])))
    flow = Flow(model, lambda model: model(torch.randn(2, 4)))
    assert flow.only_product(model[0].weight).only_reader.name == "relu"
    assert [activation() for activation in seen] == [None]


def test_a_residual_block_has_its_norms_shortcut_and_relus_found():
    block = BasicBlock(4, 8, 2, nn.Sequential(nn.Conv2d(4, 8, 1, 2), nn.BatchNorm2d(8)))
    block.bn2.running_var.fill_(4)
    sites = survey(block, lambda model: model(torch.randn(2, 4, 8, 8)))
    first, second, side = (
        sites[id(each.weight)] for each in (block.conv1, block.conv2, block.downsample[0])
    )
    assert (first.is_rectified, first.shortcut) == (True, None)
    assert (second.is_rectified, second.shortcut) == (True, block)
    assert second.projection is block.downsample
    assert second.running_mean.name == "bn2.running_mean"
    assert torch.allclose(second.gain, torch.tensor(0.5), atol=1e-4)
    assert (side.is_rectified, side.shortcut) == (False, None)


def test_an_output_with_a_second_reader_is_not_left_to_its_norm():
    def forward(m, x):
        y = m.conv(x)
        return m.norm(y).relu() * y

    model = Net(forward, conv=nn.Conv1d(4, 4, 1, bias=False), norm=nn.BatchNorm1d(4))
    site = survey(model, lambda model: model(torch.randn(2, 4, 8)))[id(model.conv.weight)]
    assert (site.running_mean, site.is_rectified) == (None, False)


@pytest.mark.parametrize("double", [lambda x: x.mul_(2), lambda x: torch.mul(x, 2, out=x)])
def test_a_tensor_that_was_changed_in_place_is_no_shortcut(double):
    model = Net(lambda m, x: m.layer(x) + double(x), layer=nn.Linear(4, 4))
    assert survey(model, lambda m: m(torch.randn(2, 4)))[id(model.layer.weight)].shortcut is None


def test_a_norm_that_two_layers_feed_is_left_to_neither():
    def forward(m, x):
        y = m.b(x)
        return m.norm(m.a(x)) + m.norm(y) + torch.clone(input=y)

    layers = {name: nn.Linear(4, 4, bias=False) for name in "ab"}
    sites = survey(Net(forward, norm=nn.BatchNorm1d(4), **layers), lambda m: m(torch.randn(2, 4)))
    assert [sites[id(layer.weight)].running_mean for layer in layers.values()] == [None, None]
