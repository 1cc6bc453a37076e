"""Quantised models under what users and their models' own code do to them."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad

import nni_compress as nc
from tests import zoo
from tests.quantizers.support import error, modes, quantized
from tests.support import assert_same, cnn, default, mlp, named, snapshot


class Rescaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.is_rescaled = mlp(), False

    def forward(self, x):
        if not self.is_rescaled:
            self.body.fc1.weight.data.mul_(4)
            self.is_rescaled = True
        return self.body(x)


def rwkv():
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 1}
    return zoo.from_transformers("RwkvForCausalLM", sizes)


SELF_EDITING = {
    "own": (Rescaling, lambda: torch.randn(64, 8)),
    "rwkv": (rwkv, lambda: {"input_ids": torch.randint(50, (8, 12))}),
}


@pytest.mark.parametrize("name", SELF_EDITING)
@pytest.mark.parametrize("has_run", [False, True])
@torch.no_grad()
def test_a_model_that_rescales_itself_does_so_once_in_each_copy(name, has_run, tmp_path):
    build, example = SELF_EDITING[name]
    model, x = build().eval(), example()
    expected = zoo.run(model if has_run else copy.deepcopy(model), x)
    before = snapshot(model)
    small = nc.quantize(model, x, [x], activations=None).model
    assert_same(snapshot(model), before)
    assert_same(zoo.run(model, x), expected)
    assert error(zoo.run(small, x), expected) < 0.05
    nc.save(small, tmp_path / "small")
    assert_same(zoo.run(nc.load(build(), tmp_path / "small").eval(), x), zoo.run(small, x))


@pytest.mark.filterwarnings("ignore:the compressed model is badly damaged")
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: nc.auto_compress(model, x, [x], macs=0.8),
        lambda model, x: nc.auto_compress(model, x, [x], macs=0.8, methods="all"),
        lambda model, x: nc.sensitivity(model, x, [x]),
        lambda model, x: nc.L1FilterPruner(model, default(0.5), dummy_input=x),
        nc.shrink,
        nc.profile,
    ],
)
@torch.no_grad()
def test_no_other_call_makes_its_source_rescale_itself_twice(call):
    model, x = Rescaling().eval(), torch.randn(256, 8)
    expected = copy.deepcopy(model)(x)
    call(model, x)
    assert_same(model(x), expected)


@pytest.mark.parametrize("name", ["T5EncoderModel", "UMT5EncoderModel"])
@pytest.mark.parametrize("activations", [None, "dynamic"])
@torch.no_grad()
def test_a_float32_layer_of_a_half_model_does_not_overflow(name, activations, tmp_path):
    model, x = zoo.from_transformers(name, zoo.T5), {"input_ids": torch.randint(100, (4, 16))}
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight *= 3e5
    model.save_pretrained(tmp_path)
    half = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    small = nc.quantize(half, x, activations=activations).model
    assert error(zoo.run(small, x), zoo.run(half, x)) < 0.05


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_an_output_that_a_hook_kept_belongs_to_its_own_input(mode):
    model = named(conv1=nn.Conv2d(4, 8, 3), relu=nn.ReLU(), conv2=nn.Conv2d(8, 8, 3))
    small, kept = quantized(model, (4, 5, 5)).model, []
    frames = torch.randn(3, 1, 4, 5, 5)
    expected = [small.conv1(frame).clone() for frame in frames]
    small.conv1.register_forward_hook(lambda *args: kept.append(args[2]))
    with mode():
        buffer = torch.empty(1, 4, 5, 5)
        for frame in frames:
            buffer.numpy()[:] = frame.numpy()
            small(buffer)
    assert_same([each.clone() for each in kept], expected)


def test_an_output_that_is_read_late_belongs_to_its_own_input():
    small, x = quantized(cnn(), (4, 5, 5)).model, torch.randn(1, 4, 5, 5)
    expected = small.conv1(x).clone()
    for _ in range(2):  # the second call takes a shorter way
        output = small.conv1(buffer := x.clone())
        buffer.numpy()[:] = 0
        assert_same(output.clone(), expected)


@pytest.mark.parametrize("scale", [0.5, 2])
def test_static_ranges_have_room_for_larger_inputs(scale):
    model, batches = cnn()[:6], list(torch.randn(8, 32, 4, 12, 12))
    result = nc.quantize(zoo.enliven(model, batches[0]), batches[0], batches, activations="static")
    x = scale * torch.randn(32, 4, 12, 12)
    assert set(modes(result).values()) == {"static"}
    assert error(result.model(x), model(x).detach()) < 0.06


def test_ranges_that_held_out_batches_outgrow_are_dynamic():
    model, batches = cnn()[:6], list(torch.randn(8, 32, 4, 12, 12))
    held_out, x = 8 * torch.randn(2, 32, 4, 12, 12)
    small = nc.quantize(zoo.enliven(model, x), batches[0], batches, validation=[held_out]).model
    assert error(small(x), model(x).detach()) < 0.03


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: setattr(weight, "data", torch.zeros(16, 8)),
        lambda weight: weight.__setitem__(0, 0),
        lambda weight: weight.data.zero_(),
        lambda weight: weight.detach().numpy().fill(0),
    ],
)
def test_an_edit_that_would_be_lost_raises(edit):
    small = quantized(mlp(), (8,)).model
    with pytest.raises((RuntimeError, ValueError), match="would be lost|read-only"):
        edit(small.fc1.weight)


@pytest.mark.parametrize("kind", ["sparse", "dynamic", "static"])
def test_tangents_pass_through_the_kernels(kind, sparse_wins):
    model, (x, direction) = nn.Sequential(nn.Linear(64, 64)), torch.randn(2, 32, 64)
    nc.finalize(nc.LevelPruner(model, default(0.9)).compress())
    if kind == "sparse":
        small = nc.compile_sparse(model, x).model.requires_grad_(False)
    else:
        small = nc.quantize(model, x, [x], activations=kind).model
    small(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(small(forward_ad.make_dual(x, direction))).tangent
    assert error(tangent, direction @ model[0].weight.detach().T) < 0.05


class TestStockMethods:
    @pytest.fixture
    def small(self):
        model = zoo.build("gpt2").eval()
        return nc.quantize(model, zoo.inputs_for(model)).model

    def test_save_pretrained_is_refused_until_the_model_has_floats_again(self, small, tmp_path):
        nc.save(small, tmp_path / "file")
        loaded = nc.load(zoo.build("gpt2"), tmp_path / "file")
        for each in (small, loaded, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
            for part in (each, each.transformer):
                with pytest.raises(nc.ConfigError, match="use export_pretrained"):
                    part.save_pretrained(tmp_path / "folder")
        assert not (tmp_path / "folder").exists()
        (floats := nc.dequantize(small)).save_pretrained(tmp_path / "folder")
        again, x = type(small).from_pretrained(tmp_path / "folder"), zoo.inputs_for(small)
        torch.testing.assert_close(zoo.run(again, x), zoo.run(floats, x))

    def test_save_pretrained_is_refused_where_norms_were_folded(self, tmp_path):
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        model, x = transformers.ResNetModel(config).eval(), torch.randn(2, 3, 32, 32)
        with pytest.raises(nc.ConfigError, match="was folded"):
            nc.dequantize(nc.quantize(model, x).model).save_pretrained(tmp_path)

    def test_tie_weights_keeps_the_tie(self, small):
        expected = zoo.run(small, x := zoo.inputs_for(small))
        small.tie_weights()
        assert small.lm_head.weight is small.transformer.wte.weight
        assert_same(zoo.run(small, x), expected)


class Flattening(nn.Linear):
    def forward(self, x):
        return super().forward(20 * x.flatten(1))


class Padding(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(20 * x, [0, 1, 0, 1])).flatten(1)


@pytest.mark.parametrize("build", [lambda: Flattening(100, 8), lambda: Padding(4, 8, 2)])
def test_a_subclass_that_changes_its_input_is_calibrated_on_what_its_weight_gets(build):
    assert set(modes(quantized(nn.Sequential(build()), (4, 5, 5))).values()) == {"static"}
