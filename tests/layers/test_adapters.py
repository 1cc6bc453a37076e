"""One small class teaches every part about a new type of layer."""

import copy

import pytest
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

    def macs(self, call):
        return call.result.numel() * len(self.module.weight)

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


class Deformed(nn.Module):
    def __init__(self, groups=1, offset_groups=1, bias=True):
        from torchvision.ops import DeformConv2d

        super().__init__()
        self.first, self.offsets = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 27 * offset_groups, 1)
        self.conv = DeformConv2d(16, 16, 3, padding=1, groups=groups, bias=bias)
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        x = self.first(x).relu()
        *offsets, mask = self.offsets(x).chunk(3, 1)
        return self.last(self.conv(x, torch.cat(offsets, 1), mask.sigmoid()).relu())


@pytest.mark.parametrize(
    "settings", [{}, {"groups": 2, "bias": False}, {"offset_groups": 4}], ids=str
)
def test_a_deformable_convolution_is_counted_refitted_and_shrunk(settings):
    dense, (*batches, x) = Deformed(**settings), torch.randn(9, 8, 3, 8, 8)
    macs = {row.name: row.macs for row in nc.profile(dense, x)}
    assert macs["conv"] == 8 * 64 * dense.conv.weight.numel()
    errors = {}
    for masker in ("l1", "apoz", "refit_filter"):
        pruner = nc.OneshotPruner(copy.deepcopy(dense), default(0.5), masker, dummy_input=x)
        small = nc.shrink(pruner.compress(batches), x).model
        assert (small.conv.in_channels, small.conv.out_channels) == (8, 8)
        errors[masker] = relative_error(small(x), dense(x))
    assert errors["refit_filter"] < errors["l1"]


@torch.library.custom_op("nni_compress_tests::secret", mutates_args=())
def secret(x: torch.Tensor, kernel: torch.Tensor) -> torch.Tensor:
    return x @ kernel


class Unknown(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8))
        self.hidden, self.seen, self.added = (nn.Parameter(torch.randn(2, 8, 8)) for _ in range(3))

    def forward(self, x):
        x = secret(self.mlp(x + self.added.mean((0, 1))), self.hidden[0].T)
        return torch.einsum("bi,eio->bo", x, self.seen)


def test_weights_outside_any_known_layer_are_named():
    model, batches = Unknown(), list(torch.randn(4, 64, 8))
    assert nc.profile(model, batches[0]).uncounted == ("hidden",)
    with pytest.warns(UserWarning, match="MACs of 'hidden' can't be counted"):
        report = nc.auto_compress(model, batches[0], batches, macs=0.7).report
    assert report.pinned.keys() & {"hidden", "seen", "added"} == {"hidden", "seen"}
    assert "without 'hidden', 'seen'" in str(nc.LevelPruner(model, default(0.5)).report())
