"""A quantised model's ONNX file is small, right, and runs on onnxruntime's integer kernels."""

from collections import Counter

import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.formats.onnx.tidying import constant
from tests import zoo
from tests.quantizers import mobile
from tests.quantizers.support import error, quantized
from tests.support import cnn


def operations_and_output(model, example, x, tmp_path):
    nc.export_onnx(model, example, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "run.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    nodes = onnx.load(tmp_path / "run.onnx").graph.node
    return Counter(n.op_type for n in nodes), torch.tensor(
        session.run(None, {"input": x.numpy()})[0]
    )


def test_a_residual_network_stays_in_bytes(tmp_path):
    from torchvision.models.resnet import BasicBlock

    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*stem, BasicBlock(8, 8), BasicBlock(8, 8), nn.Conv2d(8, 4, 1))
    model[0].weight.data[0] *= 1e-9  # its bias wouldn't fit 32 bits at its own scale
    small, x = quantized(model, (3, 10, 10), 0.06).model, torch.randn(3, 3, 12, 14)
    counts, y = operations_and_output(small, torch.randn(2, 3, 10, 10), x, tmp_path)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QuantizeLinear"]) == (6, 2, 1)
    assert error(y, small(x)) < 0.06


@pytest.mark.parametrize(
    ("options", "operation", "bytes_per_weight"),
    [
        ({"activations": "static"}, "QGemm", 1),
        ({"activations": "dynamic"}, "MatMulIntegerToFloat", 1),
        ({"activations": None, "bits": 4}, "MatMulNBits", 0.57),
        ({"activations": None, "bits": 4, "group_size": None}, "MatMulNBits", 0.57),
        ({"activations": None, "group_size": 64}, "MatMulNBits", 1.07),
    ],
)
def test_a_linear_layer_has_its_integer_form(options, operation, bytes_per_weight, tmp_path):
    small, x = (
        quantized(nn.Linear(512, 256), (3, 512), 0.2, **options).model,
        torch.randn(4, 7, 512),
    )
    x[0] *= 1000 if "dynamic" in options.values() else 1
    counts, y = operations_and_output(small, x[1:3, :3], x, tmp_path)
    assert counts[operation] == 1
    assert error(y[1:], small(x)[1:]) < 0.02
    assert (tmp_path / "model.onnx").stat().st_size < 1.1 * bytes_per_weight * 512 * 256


@pytest.mark.parametrize("bits", [4, 8])
def test_the_tracing_exporter_writes_integers_too(bits, tmp_path):
    model, tokens = zoo.Tagger().eval(), torch.randint(100, (9, 12))
    small = nc.quantize(model, tokens, [tokens], bits=bits, activations="dynamic").model
    _, y = operations_and_output(small, tokens[:2, :5], tokens, tmp_path)
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(each.data_type == onnx.TensorProto.INT8 for each in stored) >= 2
    assert error(y, small(tokens)) < 0.02


def test_a_tied_language_model_exports_with_its_cache_and_one_table(tmp_path):
    sizes = {"vocab_size": 8000, "num_hidden_layers": 1, "tie_word_embeddings": True}
    model = zoo.from_transformers("LlamaForCausalLM", zoo.SMALL | sizes).eval()
    small = nc.quantize(model, x := zoo.inputs_for(model), activations="dynamic").model
    assert nc.export_onnx(small, x, tmp_path / "model.onnx", cache=True).fixed == {}
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(len(each.raw_data) for each in stored) < 1.25 * 8000 * 64


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_a_layer_that_is_dynamic_in_torch_is_dynamic_in_the_file(scale, tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))
    small, x = quantized(model, (256,), activations="auto").model, scale * torch.randn(9, 256)
    _, y = operations_and_output(small, torch.randn(2, 256), x, tmp_path)
    assert error(y, model(x).detach()) < 0.03


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_broken_sample_gives_nan_in_the_file_too(value, activations, tmp_path):
    small = quantized(cnn(), (4, 5, 5), activations=activations).model
    (x := torch.randn(3, 4, 5, 5))[1, 2, 3, 4] = value
    _, y = operations_and_output(small, torch.randn(2, 4, 5, 5), x, tmp_path)
    assert y.isnan().tolist() == small(x).isnan().tolist() == [[each] * 4 for each in (0, 1, 0)]


def test_a_transformer_avoids_onnxruntimes_slow_operations(tmp_path):
    model = zoo.build("distilbert")
    ids = torch.randint(5, 50, (2, 9))
    x = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [5]])).long()}
    nc.export_onnx(nc.quantize(model, x).model, x, tmp_path / "model.onnx")
    operations = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert {"Softmax", "Sum"} <= operations
    assert "IsNaN" not in operations


def test_a_close_call_is_judged_by_the_scale_of_other_outputs(tmp_path):
    class Summing(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sum(1) - self.offset

    model, x = Summing(nn.Linear(64, 2)), torch.randn(1, 12, 64)
    model.register_buffer("offset", torch.zeros(1, 2))
    small = nc.quantize(model, x, activations="dynamic").model
    small.offset += small(x)  # so the example's outputs are nothing but rounding
    assert nc.export_onnx(small, x, tmp_path / "m.onnx").fixed == {}


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish, nn.SiLU])
def test_a_mobile_network_stays_in_bytes(activation, monkeypatch, tmp_path):
    model, batches = mobile.network(activation, is_gated=True)
    del model[3]
    small, x = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches).model, batches[1]
    counts, y = operations_and_output(small, batches[0][:2], x, tmp_path)
    assert (counts["QLinearConv"], counts["QuantizeLinear"], counts["DequantizeLinear"]) == (
        7,
        1,
        1,
    )
    assert error(y, small(x)) < (0.05 if activation is nn.SiLU else 0.03)  # its sigmoid is rounded


def test_a_float_convolution_has_its_weights_expanded_only_once(tmp_path):
    small = quantized(nn.Conv2d(64, 64, 3), (64, 5, 5), activations=None).model
    counts, _ = operations_and_output(small, x := torch.randn(2, 64, 5, 5), x, tmp_path)
    assert not counts.keys() & {"DequantizeLinear", "Cast", "Mul"}
    assert (tmp_path / "model.onnx").stat().st_size < 1.2 * 64 * 64 * 9


@pytest.mark.parametrize(("runtime", "group_size"), [("torch", 48), ("onnxruntime", 16)])
def test_groups_of_any_usual_size_are_fused(runtime, group_size, tmp_path):
    x = torch.randn(2, 3, 528)
    small = nc.quantize(nn.Linear(528, 32), x, bits=4, runtime=runtime).model
    counts, y = operations_and_output(small, x, x, tmp_path)
    assert (small.weight.group_size, counts["MatMulNBits"]) == (group_size, 1)
    assert error(y, small(x)) < 0.02


def test_symmetric_ranges_give_signed_bytes_without_zero_points(monkeypatch, tmp_path):
    model, batches = mobile.network(nn.SiLU)
    model.append(nn.Linear(256, 8))
    small = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches, symmetric=True).model
    nc.export_onnx(small, batches[0], tmp_path / "model.onnx", dynamic_axes=None)
    graph = onnx_ir.load(tmp_path / "model.onnx").graph
    points = [constant(n.inputs[2]) for n in graph if n.op_type == "QuantizeLinear"]
    assert len(points) > 10
    assert {(str(each.dtype), int(each)) for each in points} == {("int8", 0)}
    assert onnx_ir.DataType.INT32 not in {each.dtype for each in graph.initializers.values()}


def test_a_mixture_of_experts_routes_in_the_file_too(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "initializer_range": 0.2}
    model = zoo.from_transformers("GraniteMoeForCausalLM", zoo.SMALL | sizes).eval()
    small = nc.quantize(model, x := torch.randint(50, (2, 9))).model
    counts, y = operations_and_output(small, x, token := torch.tensor([[7]]), tmp_path)
    assert counts["MatMulIntegerToFloat"] >= 2 * 3
    assert error(y, small(token).logits) < 0.05
