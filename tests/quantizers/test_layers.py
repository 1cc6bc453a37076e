"""Each kind of layer computes what its float form does, with the kernel and without."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import nni_compress as nc
from nni_compress.kernels.integer import operators
from tests import zoo
from tests.quantizers.support import error, modes, quantized
from tests.support import cnn, named
from tests.surgery.support import Net

LAYERS = {
    "linear": (lambda: nn.Linear(33, 7), (3, 33)),
    "gpt2's": (lambda: transformers.Conv1D(12, 32), (3, 32)),
    "1-D": (lambda: nn.Conv1d(5, 6, 3, stride=2, padding=2, dilation=2), (5, 17)),
    "2-D": (lambda: nn.Conv2d(3, 8, (3, 2), stride=(1, 2), padding=1, bias=False), (3, 6, 7)),
    "same": (lambda: nn.Conv2d(4, 8, (3, 5), padding="same"), (4, 6, 7)),
    "reflect": (lambda: nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), (4, 5, 5)),
    "grouped": (lambda: nn.Conv2d(8, 12, 3, padding=1, groups=2), (8, 5, 5)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8), (8, 5, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1, groups=2), (6, 4, 4)),
    "3-D": (lambda: nn.Conv3d(2, 4, 3, padding=1), (2, 3, 4, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (5, 16)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), (4, 9)),
}


@pytest.fixture
def kernel_calls(monkeypatch):
    if operators.INSTRUCTIONS is None:
        pytest.skip("there is no kernel here")
    calls, launch = [], operators.Launch.__call__

    def record(self, x, y=None):
        calls.extend([x] if self._function is operators.KERNEL.convolve else [])
        return launch(self, x, y)

    monkeypatch.setattr(operators.Launch, "__call__", record)
    return calls


@pytest.mark.parametrize("activations", ["static", "dynamic", None])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_close_to_its_float_form_and_the_same_without_the_kernel(
    name, activations, monkeypatch, tmp_path
):
    build, shape = LAYERS[name]
    model, x = quantized(build(), shape, activations=activations).model, torch.randn(3, *shape)
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    expected = model(x)
    nc.save(model, tmp_path / "model")
    assert nc.load(build(), tmp_path / "model")(x).equal(expected)
    monkeypatch.setattr(operators, "INSTRUCTIONS", None)
    assert error(copy.deepcopy(model)(x), expected) < (3e-3 if name == "attention" else 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_four_bits_take_half_the_room(name):
    build, shape = LAYERS[name]
    model = quantized(build(), shape, 0.2, bits=4, activations="auto").model
    weight = next(m for m in model.modules() if hasattr(m, "codes"))
    assert weight.codes.nbytes == len(weight.codes) * -(-weight.inputs // 2)


@pytest.mark.parametrize(
    ("width", "asked", "size"), [(576, 128, 96), (100, 64, 50), (67, 64, None)]
)
def test_a_group_size_that_does_not_fit_gives_way_to_one_that_does(width, asked, size):
    (row,) = quantized(nn.Linear(width, 4), (width,), 0.2, bits=4, group_size=asked).report
    assert row.group_size == size
    assert ("don't divide" in row.note) == (asked != 64)


def test_attention_multiplies_each_projection_as_integers(kernel_calls):
    model = quantized(*(LAYERS["attention"][0](), (5, 16)), activations="dynamic").model
    kernel_calls.clear()
    model(torch.randn(2, 5, 16))
    assert len(kernel_calls) == 6


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "GptOssForCausalLM"])
def test_stacked_experts_multiply_as_integers(name, kernel_calls, tmp_path):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    model = zoo.from_transformers(name, zoo.SMALL | sizes | {"head_dim": 16}).eval()
    batches = [zoo.inputs_for(model, 8, 16) for _ in range(3)]
    entries = [{"op_names": ["*.experts"]}]
    small = nc.quantize(
        model, batches[0], batches, activations="dynamic", config_list=entries
    ).model
    kernel_calls.clear()
    assert 0 < error(zoo.run(small, batches[1]), zoo.run(model, batches[1]).detach()) < 0.01
    assert len(kernel_calls) == 2 * 2 * 2  # layers, experts, and matrices
    assert model.config._experts_implementation != "eager"  # noqa: SLF001
    nc.save(small, tmp_path / "model")
    again = nc.load(copy.deepcopy(model), tmp_path / "model")
    assert zoo.run(again, batches[1]).equal(zoo.run(small, batches[1]))


def test_code_that_reads_the_weight_gets_its_values():
    def forward(model, x):
        weight = model.fc.weight
        hidden = model.fc(x.to(weight.dtype)) + x @ weight.T + F.linear(x, 2 * weight[:, :])
        hidden = hidden + model.fc(hidden @ weight)  # as a tied decoder does
        queries = model.fc(model.table.weight) + model.fc(model.table.weight[:3])
        return (hidden + queries.mean(0)) @ torch.cat([weight.t().t(), weight], 1)

    dense = Net(forward, fc=nn.Linear(8, 6), table=nn.Embedding(3, 8))
    dense.fc.weight.data[0] = 0
    model = quantized(dense, (8,), activations="auto").model
    assert (model.fc.weight == 0)[0].all()
    assert (abs(model.fc.weight) > 0).equal(model.fc.weight != 0)
    with pytest.raises(RuntimeError, match="edit to it would be lost"):
        model.fc.weight.data.zero_()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_model_keeps_its_dtype(dtype):
    model, x = cnn().eval().to(dtype), torch.randn(8, 4, 5, 5).to(dtype)
    y = nc.quantize(model, x, [x], activations="static").model(x)
    assert y.dtype == dtype
    assert error(y, model(x).detach()) < 0.03


@pytest.mark.parametrize("scale", [1e-8, 1e4])
@pytest.mark.parametrize("bits", [4, 8])
def test_zeros_constants_and_extreme_weights_are_finite_and_right(scale, bits):
    model, x = nn.Linear(128, 4, bias=False), torch.randn(3, 128)
    model.weight.data *= scale
    model.weight.data[0], x[0], x[1] = 0, 0, 5
    y = nc.quantize(model, x, [x], bits=bits, activations="dynamic").model(x)
    assert not y[0].any() and not y[:, 0].any()  # noqa: PT018
    assert error(y, model(x).detach()) < (0.02 if bits == 8 else 0.2)


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_a_sample_does_not_depend_on_the_others_in_its_batch(activations):
    model, x = quantized(cnn(), (4, 5, 5), activations=activations).model, torch.randn(3, 4, 5, 5)
    alone = model(x[:1])
    x[1], x[2, 0, 0, 0] = x[1] * 1e4, torch.nan
    torch.testing.assert_close(model(x)[:1], alone)
    assert model(x)[2].isnan().all()


class TestNorms:
    def test_each_kind_is_folded_and_keeps_its_activation(self, tmp_path):
        from timm.layers import BatchNormAct2d
        from torchvision.ops import FrozenBatchNorm2d

        def build():
            norms = nn.BatchNorm2d(8), BatchNormAct2d(8), FrozenBatchNorm2d(8)
            norms[2].running_var.uniform_(0.5, 2)
            return nn.Sequential(*(m for n in norms for m in (nn.Conv2d(8, 8, 1, bias=False), n)))

        result, x = quantized(build(), (8, 4, 4), 0.05), torch.randn(2, 8, 4, 4)
        assert "3 norms were folded" in str(result.report)
        nc.save(result.model, tmp_path / "model")
        assert nc.load(build(), tmp_path / "model")(x).equal(result.model(x))
        nc.save(floats := nc.dequantize(result.model), tmp_path / "model")
        assert nc.load(build(), tmp_path / "model").eval()(x).equal(floats(x))

    @pytest.mark.parametrize(
        "forward",
        [
            lambda m, x: m.norm(y := m.conv(x)) + y,
            lambda m, x: m.norm(m.conv(x)) + m.norm(x),
            lambda m, x: m.norm(m.conv(x)) + m.conv(x.relu()),
            lambda m, x: m.norm(m.conv(x)) * m.norm.weight[0],
        ],
    )
    def test_one_stays_where_folding_would_not_be_exact(self, forward):
        model = Net(forward, conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4))
        assert isinstance(quantized(model, (4, 3, 3)).model.norm, nn.BatchNorm2d)


class TestBetweenConvolutions:
    def test_bytes_are_handed_on_and_change_nothing(self, kernel_calls):
        model, x = quantized(cnn(), (4, 5, 5)).model, torch.randn(2, 4, 5, 5)
        kernel_calls.clear()
        expected = model(x)
        assert [each.dtype for each in kernel_calls[:2]] == [torch.float32, torch.uint8]
        seen = []
        model.conv1.register_forward_hook(lambda *call: seen.append(call[2].clone()))
        assert model(x).equal(expected)
        assert (seen[0].dtype, bool(seen[0].min() < 0)) == (torch.float32, True)

    def test_features_that_are_kept_outlast_their_input(self):
        model = quantized(
            nn.Sequential(nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1)), (4, 3, 3)
        ).model
        x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
        expected, features = nc.dequantize(model)[:2](x).detach(), [model[:2](x) for _ in range(2)]
        x.normal_()
        assert error(features[0], expected) < 0.03
        assert error(torch.asarray(features[1], copy=True), expected) < 0.03
        with pytest.raises(RuntimeError, match="can't be greater than actual input"):
            quantized(nn.Conv2d(4, 4, 3), (4, 3, 3)).model(torch.ones(1, 4, 2, 2))

    def test_a_branch_that_was_never_seen_gets_floats(self):
        def forward(model, x):
            y = model.first(x)
            return model.second(y.relu() if len(x) != 5 else y.abs().mul_(0.5))

        quantized(Net(forward, first=nn.Conv2d(4, 8, 1), second=nn.Conv2d(8, 4, 1)), (4, 3, 3))

    def test_a_view_of_the_output_still_works(self):
        body = named(a=nn.Conv2d(1, 4, 3), relu=nn.ReLU(), b=nn.Conv2d(4, 4, 3))
        model = Net(lambda m, x: m.fc(m.body(x).view(-1, 16)), body=body, fc=nn.Linear(16, 3))
        result = quantized(model, (1, 6, 6))
        assert set(modes(result).values()) == {"static"}


@pytest.mark.parametrize("options", [{"activations": "static"}, {"bits": 4}])
@torch.no_grad()
def test_a_repeated_call_notices_every_change(options):
    def build():
        return nc.quantize(nn.Linear(128, 8), x, [x], **options).model

    x = torch.randn(2, 128)
    layer = build()

    def check(x):
        assert layer(x).equal(copy.deepcopy(layer)(x))

    check(x)
    layer.bias.add_(1)
    check(x)
    layer.weight.codes.zero_()
    check(x)
    layer.load_state_dict(build().state_dict())
    check(x)
    layer.weight.scales = 2 * layer.weight.scales
    for each in (x, x[:1], torch.randn(128, 2).T, x[:0]):
        check(each)
    assert layer(x * torch.nan).isnan().all()
