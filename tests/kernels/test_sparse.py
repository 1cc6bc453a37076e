import copy
import pickle
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import nni_compress as nc
from nni_compress.kernels import native
from nni_compress.kernels.sparse import operators, packing
from nni_compress.kernels.sparse.layers import SparseLayer, sparse_names
from tests import zoo
from tests.support import assert_same, default, named, snapshot

needs_kernel = pytest.mark.skipif(
    operators.KERNEL is None and not shutil.which("cc"), reason="there is no C compiler"
)


@pytest.fixture(params=[pytest.param("kernel", marks=needs_kernel), "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(operators, "KERNEL", None)
    return request.param


def pruned(model, sparsity=0.8):
    return nc.finalize(nc.LevelPruner(model, default(sparsity)).compress()).eval()


def network():
    return named(fc1=nn.Linear(100, 300), relu=nn.ReLU(), fc2=nn.Linear(300, 7, bias=False))


@needs_kernel
@settings(max_examples=300)
@given(
    outputs=st.sampled_from([1, 7, 16, 255, 256, 257, 530]),
    inputs=st.sampled_from([1, 5, 95, 96, 97, 300]),
    tokens=st.sampled_from([0, 1, 2, 7, 8, 9, 17, 33, 50, 64, 65, 200]),
    density=st.sampled_from([0, 0.003, 0.1, 1]),
    instructions=st.sampled_from(native.usable_sets(operators.KERNEL) or [None]),
    threads=st.sampled_from([1, 2, 3]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_the_kernel_equals_dense(outputs, inputs, tokens, density, instructions, threads, flags):
    has_bias, channels_first, is_strided = flags
    weight = torch.randn(outputs, inputs) * (torch.rand(outputs, inputs) < density)
    weight[1::3] = 0
    bias = torch.randn(2 * outputs)[::2] if has_bias else None
    x = torch.randn(2 if channels_first else 1, tokens, 2 * inputs)[..., ::2]
    expected = F.linear(x, weight, bias)
    x, expected = (x.mT, expected.mT) if channels_first else (x, expected)
    packed = packing.pack(weight)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "INSTRUCTIONS", instructions)
        patch.setattr(operators, "_WORK_FOR_A_THREAD", 1)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        x = x if is_strided else x.contiguous()
        actual = operators.packed_linear(x, *packed, bias, outputs, channels_first)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert packing.unpack(packed, outputs, inputs).equal(weight)


@needs_kernel
@pytest.mark.parametrize("tokens", [1, 40])
def test_damaged_structure_is_refused(tokens):
    packed, x = packing.pack(pruned(network()).fc1.weight), torch.randn(tokens, 100)
    for damage in [
        {"starts": packed.starts + 10**9},
        {"starts": packed.starts - 10**9},
        {"starts": packed.starts[:-1]},
        {"runs": torch.full_like(packed.runs, 255)},
        {"runs": packed.runs[1:]},
        {"columns": packed.columns[1:]},
        {"columns": packed.columns.long()},
        {"values": packed.values[:-99], "columns": packed.columns[:-99]},
    ]:
        with pytest.raises(ValueError, match="the sparse weight's"):
            operators.packed_linear(x, *packed._replace(**damage), None, 300, False)


def conv1d_of_transformers():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(9, 6)


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.Linear(6, 9), [(6,), (0, 6), (2, 3, 4, 6)]),
        (conv1d_of_transformers, [(2, 5, 6)]),
        (lambda: nn.Conv1d(6, 9, 1, stride=3), [(6, 10), (2, 6, 10)]),
        (
            lambda: nn.Conv2d(6, 9, 1, (2, 1), bias=False),
            [(2, 6, 5, 4), (3, 6, 1, 1), (0, 6, 2, 2)],
        ),
        (lambda: nn.Conv3d(6, 9, 1, padding="same"), [(2, 6, 2, 3, 4)]),
    ],
)
def test_each_kind_of_layer(backend, make, shapes):
    dense = pruned(make())
    layer = SparseLayer(dense)
    for x in map(torch.randn, shapes):
        torch.testing.assert_close(layer(x), dense(x))
        if x.ndim == 4:
            torch.testing.assert_close(layer(x.to(memory_format=torch.channels_last)), dense(x))
    assert layer.dense_reads == 0
    assert_same(layer.state_dict(), dense.state_dict())
    with pytest.raises(RuntimeError):
        layer(torch.randn(2, 5, 5, 5))


@pytest.mark.parametrize("name", ["distilbert", "gpt2", "t5", "shufflenet_v2_x1_0"])
def test_whole_models_compile_save_and_load(name, sparse_wins, tmp_path):
    model = zoo.build(name)
    zoo.enliven(pruned(model, 0.6), zoo.inputs_for(model, 8))
    before, result = snapshot(model), nc.compile_sparse(model, zoo.inputs_for(model))
    inputs = zoo.inputs_for(model, 3, 9)
    output = zoo.run(result.model, inputs)
    assert zoo.relative_error(output, zoo.run(model, inputs)) < 1e-4
    assert type(result.model) is type(model)
    assert len(sparse_names(result.model)) > 5
    assert sparse_names(result.model) == [row.name for row in result.report if row.is_sparse]
    assert ("reads its weight" in str(result.report)) == (name == "t5")
    assert_same(model.state_dict(), before)
    assert all(parameter.requires_grad for parameter in model.parameters())

    nc.save(result.model, tmp_path / "model.safetensors")
    loaded = nc.load(zoo.build(name), tmp_path / "model.safetensors")
    assert sparse_names(loaded) == sparse_names(result.model)
    assert_same(zoo.run(loaded, inputs), output)


def test_torchs_transformer_calls_its_sparse_layers(sparse_wins):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = pruned(nn.TransformerEncoder(layer, 2)), torch.randn(2, 5, 16)
    result = nc.compile_sparse(model, x)
    assert len(sparse_names(result.model)) == 4
    torch.testing.assert_close(result.model(x), model(x))


def test_copies_state_profile_and_torch_compile(backend, sparse_wins):
    model, x = pruned(network()), torch.randn(5, 100)
    result = nc.compile_sparse(model, x)
    compiled = result.model
    assert ("torch's own sparse product" in str(result.report)) == (backend == "torch")
    assert sum(t.numel() for t in compiled.buffers() if t.is_floating_point()) < 0.4 * 32100
    whole = torch.compile(compiled, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)), whole):
        assert_same(twin(x), compiled(x))
    torch.testing.assert_close(whole(x[:3]), model(x[:3]))
    assert nc.profile(compiled, x).layers == nc.profile(model, x).layers

    other = pruned(network())
    compiled.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(x), other(x))


def test_what_the_kernel_lacks_takes_the_dense_path(backend, sparse_wins):
    model, x = pruned(network()), torch.randn(5, 100, requires_grad=True)
    compiled = nc.compile_sparse(model, x).model
    with pytest.warns(UserWarning, match="dense path"):
        gradients = [torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, model)]
    torch.testing.assert_close(*gradients)
    with pytest.warns(UserWarning, match="dense path"), torch.autocast("cpu"), torch.no_grad():
        assert_same(compiled(x), model(x))
    with pytest.warns(UserWarning, match="dense path"), torch.no_grad():
        assert_same(compiled.double()(x.double()), model.double()(x.double()))


def test_each_layer_that_stays_dense_has_its_reason(sparse_wins):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = pruned(named(own=Doubled(8, 8), hooked=nn.Linear(8, 8), plain=nn.Linear(8, 8)))
    model.add_module("full", nn.Linear(8, 8))
    model.hooked.register_forward_hook(lambda *args: -args[2])

    def notes(model, x):
        result = nc.compile_sparse(model, x)
        torch.testing.assert_close(result.model(x), model(x))
        return [row.note for row in result.report]

    x = torch.randn(4, 8)
    assert notes(model, x) == ["it has a forward of its own", "it has hooks", "", "too few zeros"]
    assert "not torch.float64" in notes(copy.deepcopy(model).double(), x.double())[2]
    sparse_wins["model"] = [1.0, 1.1]
    assert notes(model, x)[2] == "the whole model was no faster"
    sparse_wins["layer"] = [1.05, 1.0]
    assert notes(model, x)[2] == "sparse isn't clearly faster"


def test_a_lone_layer_with_real_timing_exports(tmp_path):
    model, x = pruned(nn.Linear(512, 512), 0.99), torch.randn(64, 512)
    result = nc.compile_sparse(model, x)
    torch.testing.assert_close(result.model(x), model(x))
    assert result.report.speedup >= 1
    nc.export_onnx(SparseLayer(model), x, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 10**6
