"""GGUF's number formats, with the `gguf` package's decoders as the oracle."""

import pickle

import gguf
import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.runtimes import RUNTIMES
from tests.quantizers.support import error
from tests.support import assert_same, default

pytestmark = pytest.mark.filterwarnings("ignore:the quantised model is badly")
each_format = pytest.mark.parametrize(
    "format", [kind() for kind in RUNTIMES["llama.cpp"].own_formats()], ids=lambda each: each.name
)


def kind_of(format):
    return gguf.GGMLQuantizationType[format.name.upper()]


def rounded(format, weight):
    parameters = format.fit(weight)
    return format.decode(format.encode(weight, parameters), parameters)


@each_format
def test_the_bytes_are_what_gguf_decodes(format):
    weight = torch.randn(6, 512) * torch.rand(6, 32).repeat_interleave(16, 1)
    parameters = format.fit(weight)
    codes = torch.randint(format.low, format.high + 1, weight.shape).float()
    blocks = format.blocks(format.pack(codes), packed := format.pack_parameters(parameters))
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind_of(format)))
    assert_same(format.decode(codes, format.unpack_parameters(packed)), expected)
    assert_same(format.unpack_parameters(packed), parameters)
    assert format.row_bytes(512) == blocks.shape[1]


@each_format
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_normal_weights_lose_little_more_than_their_bits_must(format, scale):
    weight = scale * torch.randn(32, 256)
    assert error(rounded(format, weight), weight) < 1.5 * 2.0**-format.bits


@each_format
def test_odd_rows_stay_finite_and_near(format):
    ones, spike = torch.ones(256), torch.zeros(256).index_fill(0, torch.tensor(7), 5)
    weight = torch.stack([0 * ones, ones, -ones, spike, -spike, 1e-30 * ones, 2 + torch.rand(256)])
    lost = (rounded(format, weight) - weight).abs().amax(1)
    assert (lost <= 0.25 * weight.abs().amax(1) + 1e-4).all()


def correlated(count):
    mixing = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    return torch.randn(count, 256) * 0.97 ** torch.arange(256) @ mixing / 4


def network():
    return nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 32))


@each_format
@torch.no_grad()
def test_each_rounder_takes_it_and_files_keep_it(format, tmp_path):
    model, batches, x, errors = network(), correlated(2048).split(512), correlated(256), []
    for algorithm in ("nearest", "gptq", "refit"):
        small = nc.quantize(model, x, batches, format=format.name, algorithm=algorithm).model
        errors.append(error(small(x), model(x)))
    assert max(errors[1:]) < 0.85 * errors[0]
    nc.save(small, tmp_path / "small")
    for again in (nc.load(network(), tmp_path / "small"), pickle.loads(pickle.dumps(small))):
        assert again[0].weight.format == format
        assert_same(again(x), small(x))


@pytest.mark.parametrize("name", ["q2_k", "q3_k"])
@torch.no_grad()
def test_fitting_each_group_in_its_turn_beats_fitting_all_first(name, monkeypatch):
    model, batches, x = network()[0], correlated(2048).split(512), correlated(1024)
    small = nc.quantize(model, x, batches, format=name, algorithm="refit").model
    monkeypatch.setattr(type(small.weight.format), "fits_groups", False)
    other = nc.quantize(model, x, batches, format=name, algorithm="refit").model
    assert error(small(x), model(x)) < error(other(x), model(x))


@pytest.mark.parametrize("name", ["q4_0", "q3_k"])
def test_a_symmetric_format_keeps_pruned_weights_at_zero(name):
    model = nc.LevelPruner(nn.Linear(256, 8), default(0.5)).compress()
    small = nc.quantize(model, x := correlated(1024), x.split(256), format=name).model
    assert not small.weight.dequantized()[model.weight == 0].any()
