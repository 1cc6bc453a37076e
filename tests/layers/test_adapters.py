"""One small class teaches every part about a new type of layer."""

import copy

import torch
from torch import nn

import nni_compress as nc
from nni_compress.layers.adapter import LayerAdapter
from nni_compress.layers.calls import LayerCall, LayerInput
from nni_compress.layers.layout import Axis, Kind, WeightLayout
from tests.support import default, named
from tests.zoo import relative_error


@torch.library.custom_op("nni_compress_tests::project", mutates_args=())
def project(x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    return x @ kernel


class Projection(nn.Module):
    """A linear layer with its own operator, its own names, and its inputs first."""

    def __init__(self, fan_in, fan_out):
        super().__init__()
        self.fan_in, self.fan_out = fan_in, fan_out
        self.weight = nn.Parameter(torch.randn(fan_in, fan_out) / fan_in**0.5)

    def forward(self, x):
        return project(x, self.weight)


class ProjectionAdapter(LayerAdapter):
    type_names, function_names = ("Projection",), ("project", "project.default")
    kind, is_matrix = Kind.FILTERS, True
    input_sizes, output_sizes = ("fan_in",), ("fan_out",)

    def weights(self):
        return [WeightLayout("weight", self.kind, outputs=Axis(1), inputs=Axis(0))]

    def uncounted_macs(self, output):
        return output.numel() * len(self.module.weight)

    @staticmethod
    def parse_call(name, args, kwargs):
        return LayerCall(LayerInput(args[0]), args[1], inputs=Axis(0), outputs=Axis(1))


def network():
    return named(first=Projection(4, 32), relu=nn.ReLU(), second=Projection(32, 3))


def test_a_new_type_is_selected_traced_refitted_shrunk_counted_and_saved(tmp_path):
    dense, x = network(), torch.randn(2048, 4)
    result = nc.auto_compress(dense, x[:1], x.split(256), macs=0.5)
    small = result.model
    assert (small.first.fan_out, small.second.fan_in) == (16, 16)
    assert nc.profile(small, x[:1]).macs == 4 * 16 + 16 * 3

    by_norm = nc.L1FilterPruner(copy.deepcopy(dense), default(0.5), dummy_input=x).compress()
    assert relative_error(small(x), dense(x)) < relative_error(by_norm(x), dense(x)) / 2

    nc.save(small, tmp_path / "small")
    assert nc.load(network(), tmp_path / "small")(x).equal(small(x))


def test_a_container_that_shares_a_layers_name_is_no_layer():
    class Conv2d(nn.Sequential):
        pass

    model, x = Conv2d(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 2, 1)), torch.randn(2, 3, 4, 4)
    nc.L1FilterPruner(model, default(0.5), dummy_input=x).compress()
    assert nc.shrink(model, x).model[0].out_channels == 4


def test_a_bilinear_layers_macs_are_counted():
    report = nc.profile(nn.Bilinear(5, 7, 3), (torch.randn(2, 5), torch.randn(2, 7)))
    assert report.macs == 2 * 3 * (5 * 7 + 7)
