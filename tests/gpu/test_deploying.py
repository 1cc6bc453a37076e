import copy

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.execution.batches import map_tensors, to_device
from tests import zoo
from tests.gpu.support import CPU, GPU
from tests.support import assert_same, cnn, default, images, mlp, named
from tests.surgery.support import EVERYTHING, Net


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


@pytest.mark.filterwarnings("ignore:.*attn.qkv.* stay")  # Swin's heads
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_an_architecture_shrinks_as_on_the_cpu(name, dtype, tmp_path):
    model = zoo.build(name)
    zoo.enliven(model, zoo.inputs_for(model, batch=8))
    example, config = zoo.inputs_for(model), [{"op_types": EVERYTHING, "sparsity": 0.5}]
    nc.L1FilterPruner(model, config, dummy_input=example).compress()
    expected = nc.shrink(model, example).model.to(GPU, dtype)
    example = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, example)
    small = nc.shrink(model.to(GPU, dtype), example).model
    assert shapes(small) == shapes(expected)
    nc.save(small, tmp_path / "small.safetensors")
    loaded = nc.load(zoo.build(name).to(GPU), tmp_path / "small.safetensors").eval()
    assert_same(loaded.state_dict(), small.state_dict())
    with torch.no_grad():
        outputs = [zoo.run(each, to_device(example, GPU)) for each in (loaded, small)]
    assert_same(*outputs)


@pytest.mark.filterwarnings("error")  # cuDNN warns of weights that lie apart
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_loses_inputs_and_units(kind, tmp_path):
    def build():
        layers = {"a": nn.Linear(4, 8), "b": kind(8, 12, 2), "c": nn.Linear(12, 3)}
        return Net(lambda m, x: m.c(m.b(m.a(x))[0]), **layers).to(GPU)

    model, x = build(), torch.randn(5, 2, 4, device=GPU)
    nc.L1FilterPruner(model, [{"op_types": EVERYTHING, "sparsity": 0.5}], dummy_input=x).compress()
    small = nc.shrink(model, x).model
    assert (small.b.input_size, small.b.hidden_size) == (4, 6)
    nc.save(small, tmp_path / "small.safetensors")
    assert_same(nc.load(build(), tmp_path / "small.safetensors")(x), small(x))


def test_constants_are_folded_to_float32s_precision():
    model = named(a=nn.Conv2d(64, 64, 1), b=nn.Conv2d(64, 64, 3, groups=64), c=nn.Conv2d(64, 4, 1))
    x = torch.randn(2, 64, 9, 9)
    model.a.weight.detach()[::2] = 0
    result = nc.shrink(copy.deepcopy(model).to(GPU), x)
    assert result.model.c.in_channels == 32
    assert zoo.relative_error(result.model.cpu()(x), model(x)) < 1e-5


def test_the_training_path_is_compared_too():
    class Branching(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x).relu()
            return self[1](hidden * hidden.shape[1] if self.training else hidden)

    model, x = Branching(nn.Linear(8, 16), nn.Linear(16, 4)), torch.randn(4, 8)
    nc.L1FilterPruner(model.to(GPU), default(0.5), dummy_input=x).compress()
    with pytest.warns(UserWarning, match="stay"):
        assert nc.shrink(model, x).model[0].out_features == 16


@pytest.mark.parametrize("name", ["resnet18", "bert", "llama", "lstm"])
def test_a_profile_counts_what_it_counts_on_the_cpu(name):
    model = zoo.build(name)
    example = zoo.inputs_for(model)
    on_cpu, on_gpu = (nc.profile(model.to(device), example) for device in (CPU, GPU))
    assert (on_gpu.layers, on_gpu.bytes) == (on_cpu.layers, on_cpu.bytes)


def test_onnx_leaves_the_model_on_the_gpu(tmp_path):
    model = cnn().to(GPU)
    nc.export_onnx(model, images()[0][0].to(GPU), tmp_path / "model.onnx")
    assert model.fc.weight.is_cuda
    assert (tmp_path / "model.onnx").exists()


def test_the_sparse_kernel_says_that_it_is_for_the_cpu():
    model = nc.LevelPruner(mlp().to(GPU), default(0.9)).compress()
    report = nc.compile_sparse(model, torch.randn(4, 8)).report
    assert ["on the CPU" in row.note for row in report] == [True, True]
