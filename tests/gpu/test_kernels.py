import pytest
import torch

from nni_compress.kernels.gpu import backends
from nni_compress.number_formats.base import FORMATS
from nni_compress.rounders.gptq import FactoredHessian
from nni_compress.rounders.grid import Grid
from tests.gpu.layers import CASES, layer_and_input, reference_of
from tests.gpu.support import CPU, GPU
from tests.served.support import error

pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")


def on_gpu(case, tokens):
    model, x = layer_and_input(case, tokens)
    expected = reference_of(model, x)
    return model.to(GPU), x.to(GPU), expected.to(GPU)


@pytest.mark.parametrize("tokens", [1, 17, 100])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_each_kernel_is_trusted_and_never_waits(case, tokens, monkeypatch):
    if case == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs Ada or newer")
    monkeypatch.setattr(backends, "VERDICTS", {})
    model, x, expected = on_gpu(case, tokens)
    model(x)
    assert list(backends.VERDICTS.values()) == [True]
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = model(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert error(y, expected) < 0.01


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_cuda_graph_follows_its_input(case, is_warm):
    model, x, expected = on_gpu(case, 2)
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    (model if is_warm else on_gpu(case, 2)[0])(static)
    with torch.cuda.graph(graph):
        y = model(static)
    assert error(model(x), expected) < 0.01
    static.copy_(x)
    graph.replay()
    assert error(y, expected) < 0.01


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_it_compiles_with_cuda_graphs(case):
    model, x, expected = on_gpu(case, 2)
    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        assert error(compiled(x), expected) < 0.02


@pytest.mark.parametrize("name", ["int4", "fp8", "q4_k", "iq4_nl"])
def test_the_captured_sweep_rounds_as_well_as_the_cpu(name, caplog):
    x, weight, errors = torch.randn(2048, 512) @ torch.randn(512, 512), torch.randn(64, 512), []
    grid = Grid(FORMATS[name](FORMATS[name].default_group_size))
    for device in (CPU, GPU):
        hessian, floats = (x.T @ x / x.square().sum(0).mean())[None].to(device), weight.to(device)
        factored = FactoredHessian(hessian, hessian.diagonal(dim1=1, dim2=2), 0.01, grid)
        codes, scales, _ = factored.round(floats, grid.scales(floats))
        errors.append((x @ (grid.values(codes, scales).cpu() - weight).T).norm())
    assert errors[1] < 1.05 * errors[0]
    assert "CUDA graph" not in caplog.text
