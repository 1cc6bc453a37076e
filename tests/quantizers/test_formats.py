"""Formats, backends and runtimes are independent of each other, and of this machine."""

import copy
import pickle

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.kernels.integer import operators
from nni_compress.number_formats.base import FORMATS, Format
from nni_compress.quantized import matrix
from tests import zoo
from tests.forking import run_forked
from tests.formats.test_onnx import in_onnxruntime
from tests.quantizers.offset_format import Offset4
from tests.quantizers.support import error, modes, quantized
from tests.quantizers.test_quantize import ALGORITHMS, correlated, deep
from tests.support import assert_same, cnn, default, images, mlp, sgd, train

LEVELS = torch.tensor([-1, -0.5, -0.2, -0.05, 0.1, 0.3, 0.6, 1])


class Table3(Format):
    """Eight uneven levels, of which none is zero."""

    name, bits = "table3", 3
    low, high = 0, 7
    default_group_size = 16

    def fit(self, weight, importance=None):
        return self.grouped(weight).abs().amax(2).clamp(min=1e-12)

    def affine(self, parameters):
        return parameters, None

    def round(self, x):
        return torch.bucketize(x.contiguous(), (LEVELS[1:] + LEVELS[:-1]) / 2).float()

    def levels(self, codes):
        return LEVELS[codes.long()]


class Nested4(Format):
    """Each group's scale is a byte, times one float for the row."""

    name, bits = "nested4", 4
    low, high = -7, 7
    default_group_size = 16

    def fit(self, weight, importance=None):
        scales = self.grouped(weight).abs().amax(2).clamp(min=1e-12) / self.high
        unit = scales.amax(1, keepdim=True) / 255
        return torch.cat([unit, (scales / unit).ceil().clamp(1, 255)], 1)

    def affine(self, parameters):
        return parameters[:, :1] * parameters[:, 1:], None

    def rescaled(self, parameters, gains):
        return torch.cat([parameters[:, :1] * gains[:, None], parameters[:, 1:]], 1)

    def pack_parameters(self, parameters):
        unit = parameters[:, :1].contiguous().view(torch.uint8)
        return torch.cat([unit, parameters[:, 1:].byte()], 1)

    def unpack_parameters(self, packed):
        return torch.cat([packed[:, :4].flatten().view(torch.float32)[:, None], packed[:, 4:]], 1)


NEW = [each.name for each in (Offset4, Table3, Nested4)]
pytestmark = pytest.mark.filterwarnings("ignore:the quantised model is badly damaged")


@pytest.mark.parametrize("name", NEW)
@torch.no_grad()
def test_a_new_format_works_with_every_rounder_and_in_files(name, tmp_path):
    model, batches, x, errors = deep(), correlated(4096).split(512), correlated(512), []
    for algorithm in ALGORITHMS:
        small = nc.quantize(model, x, batches, format=name, algorithm=algorithm).model
        nc.save(small, tmp_path / "small")
        for again in (nc.load(deep(), tmp_path / "small"), pickle.loads(pickle.dumps(small))):
            assert again[0].weight.format.name == name
            assert_same(again(x), small(x))
        torch.testing.assert_close(nc.dequantize(small)(x), small(x))
        errors.append(error(small(x), model(x)))
    nearest, gptq, refit = errors
    assert refit < gptq < 0.8 * nearest < 2.0 ** (1 - FORMATS[name].bits)


def test_an_offset_fits_weights_that_are_not_centred():
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    model.weight.data += 1
    with_offset, without = (nc.quantize(model, x, format=f).model(x) for f in ("offset4", "int4"))
    assert error(with_offset, model(x).detach()) < error(without, model(x).detach()) / 5


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_pruned_weight_gets_the_value_that_is_nearest_to_zero(name, algorithm):
    model = nc.LevelPruner(nn.Linear(64, 8), default(0.5)).compress()
    weight = nc.quantize(
        model, x := correlated(512), [x], format=name, algorithm=algorithm
    ).model.weight
    format, parameters = weight.format, weight.format.unpack_parameters(weight.scales)
    every = [torch.full((8, 64), code) for code in range(format.low, format.high + 1)]
    least = torch.stack([format.decode(codes, parameters) for codes in every]).abs().amin(0)
    assert_same(weight.abs()[model.weight == 0], least[model.weight == 0])


@pytest.mark.parametrize("name", NEW)
def test_training_simulates_a_new_format_as_it_is_converted(name):
    model, entry = cnn(), {"op_types": ["default"], "format": name, "quant_types": ["weight"]}
    quantizer = nc.QATQuantizer(model, [entry], dummy_input=(x := torch.randn(32, 4, 5, 5)))
    train(quantizer.compress(), sgd(model), images(4))
    assert error(quantizer.convert().model(x), model.eval()(x).detach()) < 1e-4


def test_tables_and_experts_take_a_new_format():
    model = zoo.from_transformers("MixtralForCausalLM", zoo.SMALL | {"num_key_value_heads": 2})
    entries, x = [{"op_types": ["default"], "format": "offset4"}], zoo.inputs_for(model)
    small = nc.quantize(model.eval(), x, config_list=entries).model
    torch.testing.assert_close(zoo.run(small, x), zoo.run(nc.dequantize(small), x))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("inputs", [1, 7, 8])
def test_every_code_is_packed_and_comes_back(name, inputs):
    format = FORMATS[name]()
    inputs *= format.block_size or 1
    codes = torch.arange(format.low, format.high + 1).repeat(inputs).view(-1, inputs)
    assert format.unpack(format.pack(codes.float()), inputs).tolist() == codes.tolist()


def test_what_a_runtime_or_a_file_cannot_hold_is_refused(tmp_path):
    with pytest.raises(nc.ConfigError, match="onnxruntime can't run 'offset4'"):
        nc.quantize(mlp(), x := torch.randn(2, 8), format="offset4", runtime="onnxruntime")
    with pytest.raises(nc.ConfigError, match="ONNX has no form for offset4"):
        nc.export_onnx(nc.quantize(mlp(), x, format="offset4").model, x, tmp_path / "m.onnx")
    with pytest.raises(nc.ConfigError, match="contradict"):
        nc.quantize(mlp(), x, format="int8", bits=4)
    with pytest.raises(nc.ConfigError, match="did you mean 'onnxruntime'"):
        nc.quantize(mlp(), x, runtime="onnx_runtime")


def test_the_runtime_decides_whether_a_linear_layer_is_static(tmp_path):
    options = {"activations": "auto", "algorithm": "refit"}
    for runtime, expected in [("torch", "dynamic"), ("onnxruntime", "static")]:
        result = quantized(nn.Linear(256, 64), (256,), runtime=runtime, **options)
        assert set(modes(result).values()) == {expected}
    nc.export_onnx(result.model, x := torch.randn(4, 256), tmp_path / "m.onnx")
    assert error(in_onnxruntime(tmp_path / "m.onnx", input=x), result.model(x)) < 1e-3


def test_a_model_is_the_same_whichever_machine_made_it(monkeypatch, tmp_path):
    model, batches = cnn().eval(), list(torch.randn(4, 32, 4, 5, 5))
    nc.save(nc.quantize(model, batches[0], batches, algorithm="refit").model, tmp_path / "here")
    monkeypatch.setattr(operators, "INSTRUCTIONS", None)
    nc.save(nc.quantize(model, batches[0], batches, algorithm="refit").model, tmp_path / "there")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "there").read_bytes()


def test_the_first_backend_that_takes_a_call_is_asked_once(monkeypatch):
    small, asked = quantized(nn.Linear(8, 4), (8,)).model, []

    def for_pairs(weight, call, run):
        asked.append(len(call.input.tensor))
        return (lambda x: x[:, :4]) if asked[-1] == 2 else None

    expected = copy.deepcopy(small)(x := torch.randn(3, 8))
    monkeypatch.setattr(matrix, "BACKENDS", [for_pairs, *matrix.BACKENDS])
    assert_same([small(x[:2]), small(x[1:]), small(x)], [x[:2, :4], x[1:, :4], expected])
    assert asked == [2, 3]


@pytest.mark.parametrize(
    "options", [{}, {"activations": "dynamic"}, {"bits": 4, "activations": None}]
)
def test_torch_export_needs_nothing_of_ours(options, tmp_path):
    small, x = quantized(cnn(), (4, 5, 5), 0.2, **options).model, torch.randn(3, 4, 5, 5)
    torch.export.save(torch.export.export(small, (x,)), tmp_path / "small.pt2")
    torch.save([x, small(x)], tmp_path / "io.pt")
    program = (
        "import sys; sys.modules['nni_compress'] = None; import torch; x, y = torch.load('io.pt'); "
        "print(float((torch.export.load('small.pt2').module()(x) - y).norm() / y.norm()))"
    )
    assert float(run_forked("-c", program, cwd=tmp_path)) < 1e-3


def test_fp8_is_torchs_own_type():
    format, codes = FORMATS["fp8"](), torch.arange(-126.0, 127)[None]
    levels = format.levels(codes)
    floats = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert levels[0].equal(floats[floats.isfinite()].unique())
    assert format.round(levels).equal(codes)
    assert format.snap(torch.tensor([[1e9, -500, 17.1]])).tolist() == [[448, -448, 18]]
