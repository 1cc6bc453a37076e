"""The GPU's backend without a GPU: on the CPU twins of its kernels, and on their meta kernels."""

import logging

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import nni_compress as nc
from nni_compress.kernels.gpu import backends, products
from nni_compress.quantized.matrix import BACKENDS
from tests.gguf_files.support import language_model, token_batches
from tests.gpu.layers import CASES, layer_and_input, reference_of
from tests.served.support import error

pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")


def _convert(pairs, count):
    """Torch's tests give the GPU two codes in a byte, the first one high, and the CPU one each."""
    assert pairs.dtype == torch.uint8
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).int()
    return torch._convert_weight_to_int4pack_for_cpu(codes, count)


@pytest.fixture
def twins(monkeypatch):
    """Return a function that makes the CPU count as a GPU, and the list of the kernels that ran."""
    ran, int_mm, scaled_mm = [], torch._int_mm, torch._scaled_mm

    def int4(*args):
        ran.append("_weight_int4pack_mm")
        return torch._weight_int4pack_mm_for_cpu(*args)

    def int8(x, weight):
        assert x.shape[0] > 16
        ran.append("_int_mm")
        return int_mm(x, weight)

    def fp8(*args):
        ran.append("_scaled_mm")
        return scaled_mm(*args)

    def start(*, counting=True):
        monkeypatch.setattr(backends, "DEVICE_TYPES", ("cpu",))
        monkeypatch.setattr(backends, "VERDICTS", {})
        monkeypatch.setattr(torch, "_convert_weight_to_int4pack", _convert)
        monkeypatch.setattr(torch, "_weight_int4pack_mm", int4)
        if counting:
            monkeypatch.setattr(torch, "_int_mm", int8)
            monkeypatch.setattr(torch, "_scaled_mm", fp8)
        BACKENDS.insert(0, backends.gpu_kernel)
        return ran

    before = list(BACKENDS)
    yield start
    BACKENDS[:] = before


class Waits(TorchDispatchMode):
    """Fails on an operation whose result the host would have to wait for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits.intersection(func.tags), func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [1, 5, 100])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_each_case_gets_its_kernel_and_the_references_result(twins, case, tokens):
    model, x = layer_and_input(case, tokens)
    expected, ran = reference_of(model, x), twins()
    model(x)
    assert all(backends.VERDICTS.values())
    ran.clear()
    with Waits():
        y = model(x.clone())
    kernel = CASES[case].kernel
    is_expanded = kernel is None or (tokens > backends.FEW_TOKENS and "int4" in kernel)
    assert ran == ([] if is_expanded else [kernel])
    assert (y.dtype, y.shape) == (x.dtype, expected.shape)
    assert error(y, expected) < 0.01


@pytest.mark.parametrize("case", ["int8", "int8, static", "int8, for vLLM", "fp8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@torch.no_grad()
def test_a_bad_token_spoils_only_itself(twins, case, bad):
    model, x = layer_and_input(case, 3)
    twins()
    x[0, 1, 7] = bad
    assert model(x).isfinite().all(2).tolist() == [[True, False, True]]


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_it_compiles_into_one_graph(twins, case):
    model, x = layer_and_input(case, 3)
    expected = reference_of(model, x)
    twins(counting=False)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert error(compiled(x), expected) < 0.01
    assert list(backends.VERDICTS.values()) == [True]
    for tokens in (2, 50, 100):
        assert compiled(x[:, :1].expand(1, tokens, -1).clone()).shape[1] == tokens


@torch.no_grad()
def test_four_bits_are_packed_before_the_compiled_model_first_runs(twins, monkeypatch):
    (model, x), events, tiled = layer_and_input("int4", 1), [], products.tiled
    twins()
    monkeypatch.setattr(products, "tiled", lambda *a: events.append("packed") or tiled(*a))
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: events.append("compiled") or graph)(x)
    assert events == ["packed", "packed", "compiled"]  # the first is the trial's layer


@pytest.mark.parametrize("flaw", ["differs", "fails"])
@torch.no_grad()
def test_a_kernel_that_is_wrong_steps_aside_with_one_line(twins, monkeypatch, caplog, flaw):
    def with_halves_swapped(pairs, count):
        if flaw == "fails":
            raise RuntimeError("needs a newer GPU")
        return _convert(pairs << 4 | pairs >> 4, count)

    model, x = layer_and_input("int4", 2)
    expected = reference_of(model, x)
    twins()
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", with_halves_swapped)
    with caplog.at_level(logging.WARNING):
        assert error(model(x), expected) < 0.01
        model(x[:, :1])
    (line,) = caplog.messages
    assert line.startswith("_weight_int4pack_mm isn't used")
    assert flaw in line


@torch.no_grad()
def test_autocast_gets_the_reference_even_after_a_plain_call(twins):
    model, x = layer_and_input("int8, static", 2)
    ran = twins()
    model(x)
    ran.clear()
    with torch.autocast("cpu", torch.bfloat16):
        model(x)
    assert not ran


def test_gradients_come_from_the_reference(twins):
    model, x = layer_and_input("int8", 2)
    ran = twins()
    model(x.requires_grad_()).sum().backward()
    assert x.grad.any()
    assert not ran


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.kernel])
@pytest.mark.parametrize("inputs", [96, 192, 256])
@torch.no_grad()
def test_the_gpus_meta_kernels_take_our_shapes_types_and_strides(case, tokens, inputs, monkeypatch):
    monkeypatch.setattr(products, "derived", lambda sources, purpose, build: build())
    model, x = layer_and_input(case, tokens, inputs)
    weight, kernel = model[0].weight, backends.KERNELS[CASES[case].kernel]
    assert kernel.fits(weight, x)
    with FakeTensorMode():
        for name, real in weight.named_buffers():
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cuda")
            setattr(weight, name, fake)
        x, bias = (
            torch.empty(shape, dtype=x.dtype, device="cuda") for shape in (x.shape[1:], [64])
        )
        y = kernel.multiply(weight, x, bias)
    assert (y.shape, y.dtype, y.device.type) == ((tokens, 64), x.dtype, "cuda")


@torch.no_grad()
def test_a_transposed_layer_and_stacked_experts(twins):
    ids = token_batches()[0][:1, :4]
    models = [language_model(name, 128).bfloat16() for name in ("gpt2", "mixtral")]
    small = [nc.quantize(model, ids, bits=4).model for model in models]
    expected, ran = [model(ids).logits for model in small], twins()
    for model, logits in zip(small, expected, strict=True):
        ran.clear()
        assert error(model.cpu()(ids).logits, logits) < 0.05
        assert len(ran) > 8
