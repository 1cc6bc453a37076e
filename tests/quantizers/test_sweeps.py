"""What saves launches on a GPU must change no result: joined layers, and the captured sweep."""

import logging

import pytest
import torch

import nni_compress as nc
from nni_compress.execution import graphs
from nni_compress.number_formats.base import FORMATS
from nni_compress.quantizers import rounding
from nni_compress.rounders.gptq import FactoredHessian
from nni_compress.rounders.grid import Grid
from tests.gguf_files.support import language_model, token_batches
from tests.served.support import error

pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")


@pytest.mark.parametrize("algorithm", ["gptq", "refit"])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
@torch.no_grad()
def test_layers_that_read_one_input_are_solved_as_one(name, algorithm, monkeypatch):
    model, batches, shapes = language_model(name), token_batches(16), []
    solve = FactoredHessian.round
    monkeypatch.setattr(
        FactoredHessian, "round", lambda s, w, *a: shapes.append(w.shape) or solve(s, w, *a)
    )
    options = {"bits": 4, "algorithm": algorithm, "runtime": "vllm"}
    joined = nc.quantize(model, batches[0], batches[1:], **options).model
    assert len(shapes) == 2 * 4
    monkeypatch.setattr(rounding, "_JOINING", ())
    apart = nc.quantize(model, batches[0], batches[1:], **options).model
    assert len(shapes) == 2 * (4 + 7)
    exact = model(batches[0]).logits
    assert error(joined(batches[0]).logits, exact) < 1.05 * error(apart(batches[0]).logits, exact)
    ours, theirs = (each.model.layers[0].self_attn.v_proj for each in (joined, apart))
    assert (ours.weight.codes == theirs.weight.codes).float().mean() > 0.9
    assert ours.bias is None or error(ours.bias, theirs.bias) < 0.02


def test_layers_of_different_formats_stay_apart():
    config_list = [{"op_types": ["Linear"]}, {"op_names": ["*.k_proj"], "quant_bits": 4}]
    batches = token_batches()
    small = nc.quantize(language_model(), batches[0], batches, config_list=config_list).model
    attention = small.model.layers[0].self_attn
    assert [attention.q_proj.weight.bits, attention.k_proj.weight.bits] == [8, 4]


def like_a_graph(run, device):
    """As a graph does, read the tensors that were there at first, and write to the same results."""
    results = run()

    def replay():
        for old, new in zip(results, run(), strict=True):
            old.copy_(new)
        return results

    return replay


def failing(run, device):
    raise RuntimeError("operation not permitted when stream is capturing")


def stuck(run, device):
    results = [torch.zeros_like(each) for each in run()]
    return lambda: results


@pytest.mark.parametrize("record", [like_a_graph, failing, stuck])
@pytest.mark.parametrize(("name", "inputs"), [("int8", 300), ("fp8", 256), ("q4_k", 512)])
def test_a_captured_sweep_gives_the_same_codes(name, inputs, record, monkeypatch, caplog):
    x, weight, grid = torch.randn(1024, inputs), torch.randn(16, inputs), Grid(FORMATS[name]())
    hessian = (x.T @ x / len(x))[None]
    factored = FactoredHessian(hessian, hessian.diagonal(dim1=1, dim2=2), 0.01, grid)
    expected = factored.round(weight, grid.scales(weight))
    monkeypatch.setattr(graphs, "can_capture", lambda _: True)
    monkeypatch.setattr(graphs, "record", record)
    with caplog.at_level(logging.WARNING):
        actual = factored.round(weight, grid.scales(weight))
    assert (actual.codes == expected.codes).float().mean() > 0.99
    assert len(caplog.messages) == (record is not like_a_graph)
