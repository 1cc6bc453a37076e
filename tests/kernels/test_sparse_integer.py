"""Quantised weights on the sparse kernel, on each instruction set that this CPU has."""

import copy
import json
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nni_compress as nc
from nni_compress.formats import quantized
from nni_compress.kernels import native
from nni_compress.kernels.integer import operators
from nni_compress.kernels.sparse import operators as sparse
from nni_compress.quantized.swapping import places_of_weights
from tests import zoo
from tests.kernels.test_integer import FORMATS, integers
from tests.kernels.test_sparse import network
from tests.support import assert_same, named

SETS = native.usable_sets(sparse.KERNEL)
pytestmark = [
    pytest.mark.skipif(not SETS, reason="there is no kernel here"),
    pytest.mark.usefixtures("sparse_wins"),
]
SHAPES = st.tuples(
    st.sampled_from([0, 1, 2, 7, 9, 16, 17, 33, 50, 64, 65, 130]),
    st.sampled_from([1, 3, 4, 63, 383, 384, 385, 800]),
    st.sampled_from([1, 7, 16, 255, 257, 530]),
)


def in_blocks(outputs, inputs, density, bits=8):
    kept = (torch.rand(outputs, -(-inputs // 4)) < density).repeat_interleave(4, 1)
    return integers((outputs, inputs), bits) * kept[:, :inputs]


def product(x, codes, others, instructions, is_sparse):
    with pytest.MonkeyPatch.context() as patch:
        for module in (sparse, operators):
            patch.setattr(module, "INSTRUCTIONS", instructions)
            patch.setattr(module, "_WORK_FOR_A_THREAD", 1)
        patch.setattr(torch, "get_num_threads", lambda: 3)
        return operators.integer_product(x, codes, [], None, *others, is_sparse)


@pytest.mark.parametrize("instructions", SETS)
@settings(max_examples=60)
@given(SHAPES, st.sampled_from([0, 0.01, 0.2, 1]), st.sampled_from([4, 8]))
def test_the_kernel_is_exact(instructions, shape, density, bits):
    (tokens, inputs, outputs), zero = shape, int(torch.randint(256, ()))
    weight, x = (
        in_blocks(outputs, inputs, density, bits),
        torch.randint(-300, 300, (tokens, inputs)),
    )
    others = torch.ones(outputs, 1), None, None, torch.tensor([1.0, zero])
    y = product(x.float(), FORMATS[bits].pack(weight), others, instructions, True)
    assert y.equal((x.clamp(-zero, 255 - zero) @ weight.long().T).float())


@pytest.mark.skipif(operators.INSTRUCTIONS is None, reason="there is no dense kernel here")
@pytest.mark.parametrize("instructions", SETS)
@settings(max_examples=40)
@given(SHAPES, st.booleans(), st.booleans(), st.booleans())
def test_it_gives_the_dense_kernels_output(instructions, shape, has_bias, has_factors, is_static):
    tokens, inputs, outputs = shape
    codes, x = in_blocks(outputs, inputs, 0.2), torch.randn(tokens, inputs)
    x[5:6, -1], x[20:21, 0] = torch.nan, torch.inf
    others = (
        torch.rand(outputs, 1) / 100,
        torch.randn(outputs) if has_bias else None,
        torch.rand(inputs) if has_factors else None,
        torch.tensor([0.02, 100]) if is_static else None,
    )
    expected = product(x, codes, others, operators.INSTRUCTIONS, False)
    slack = 0 if instructions else 1e-5  # the portable kernel may lack a fused multiply-add
    actual = product(x, codes, others, instructions, True)
    torch.testing.assert_close(actual, expected, atol=slack, rtol=slack, equal_nan=True)


def quantised(model, x, **options):
    entry = {"op_types": ["Linear", "Conv1D", "Conv2d"], "sparsity": 0.8, "block_shape": [1, 4]}
    nc.finalize(nc.LevelPruner(model.eval(), [entry]).compress())
    options = {"activations": "dynamic", "algorithm": "nearest"} | options
    return nc.quantize(model, x, [x], **options).model


def sparse_weights(model):
    return [places[0].name for w, places in places_of_weights(model).items() if w.mode.is_sparse]


@pytest.fixture
def calls(monkeypatch):
    seen, launch = [], native.Launch.__call__

    def record(self, *args):
        seen.extend(args[:1] if self._function is sparse.KERNEL.multiply else [])
        return launch(self, *args)

    monkeypatch.setattr(native.Launch, "__call__", record)
    return seen


@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_whole_models_compile_save_and_load(name, calls, tmp_path):
    model = zoo.build(name)
    model, inputs = quantised(model, zoo.inputs_for(model)), zoo.inputs_for(model, 3, 9)
    result = nc.compile_sparse(model, zoo.inputs_for(model))
    assert not sparse_weights(model)
    calls.clear()
    output = zoo.run(result.model, inputs)
    assert len(calls) == sum(row.is_sparse for row in result.report) > 5
    assert zoo.relative_error(output, zoo.run(model, inputs)) < 1e-6

    nc.save(result.model, tmp_path / "model.safetensors")
    loaded = nc.load(zoo.build(name), tmp_path / "model.safetensors")
    assert sparse_weights(loaded) == sparse_weights(result.model)
    assert_same(zoo.run(loaded, inputs), output)


def test_a_block_of_zeros_takes_one_bit_in_a_file(tmp_path):
    model = quantised(nn.Linear(512, 512), torch.randn(8, 512))
    nc.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 512 * 512 * (0.2 + 1 / 32) + 8000
    assert nc.load(nn.Linear(512, 512), tmp_path / "model").weight.codes.equal(model.weight.codes)


def test_copies_new_weights_and_torch_compile():
    x = torch.randn(5, 100)
    model, other = quantised(network(), x), quantised(network(), x)
    compiled = nc.compile_sparse(model, x).model
    whole = torch.compile(compiled, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)), whole):
        assert len(sparse_weights(twin)) == 2
        assert_same(twin(x), compiled(x))
    assert nc.profile(compiled, x).layers == nc.profile(model, x).layers
    compiled.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(x), other(x))


def test_convolutions_that_hand_on_bytes(calls):
    layers = [
        nn.Conv2d(4, 32, 3),
        nn.Conv2d(32, 32, 1),
        nn.Conv2d(32, 32, 1, 2),
        nn.Conv2d(32, 8, 1),
    ]
    model, x = nn.Sequential(*(m for c in layers for m in (c, nn.ReLU()))), torch.randn(4, 4, 9, 9)
    model = quantised(model, x, activations="static")
    result = nc.compile_sparse(model, x)
    assert sparse_weights(result.model) == ["2.weight", "6.weight"]
    assert "without a stride" in list(result.report)[1].note
    calls.clear()
    for _ in range(2):  # the second call takes the short way
        torch.testing.assert_close(result.model(x), model(x))
    assert len(calls) == 4


def test_each_layer_that_stays_dense_has_its_reason(sparse_wins):
    def note(model):
        return next(iter(nc.compile_sparse(model, x).report)).note

    x, scattered = torch.randn(4, 64), named(fc=nn.Linear(64, 64))
    nc.finalize(nc.LevelPruner(scattered, [{"op_types": ["Linear"], "sparsity": 0.6}]).compress())
    assert note(nc.quantize(scattered, x, [x]).model) == "too few 1x4 blocks of zeros"
    assert "takes float inputs" in note(quantised(nn.Linear(64, 64), x, activations=None))
    compiled = nc.compile_sparse(quantised(nn.Linear(64, 64), x), x).model
    assert sparse_weights(compiled)
    sparse_wins["layer"] = [1.0, 2.0]
    assert not sparse_weights(nc.compile_sparse(compiled, x).model)


def test_a_weight_that_is_wrongly_marked_is_refused():
    model = quantised(nn.Conv2d(4, 8, 3), torch.randn(2, 4, 5, 5), activations="static")
    entry, parts = quantized.encode(model.weight)
    entry = json.loads(json.dumps(entry).replace('"is_sparse": false', '"is_sparse": true'))
    with pytest.raises(ValueError, match="marked for the sparse kernel"):
        quantized.decode(entry, parts)
