"""Quantising for a runtime that keeps its activations as bytes."""

import copy
import itertools

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.calibration.flow import Flow
from nni_compress.quantized.points import rounded_sides
from nni_compress.quantizers.in_bytes.graph import Graph
from nni_compress.quantizers.in_bytes.placement import place
from nni_compress.quantizers.targets import find_targets
from nni_compress.runtimes.costs import ONNXRUNTIME
from tests.quantizers import mobile
from tests.quantizers.support import error, modes


def test_sums_gates_and_activations_are_rounded_and_saved(monkeypatch, tmp_path):
    model, batches = mobile.network(nn.SiLU, is_gated=True)
    before = copy.deepcopy(model.state_dict())
    small, x = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches).model, batches[0] * 0.9
    rounding = {type(each) for each in small.modules() if rounded_sides(each)}
    assert rounding == {mobile.Block, mobile.Gate, nn.SiLU, nn.Sigmoid}
    assert error(small(x), model(x)) < 0.1
    nc.save(small, tmp_path / "model")
    assert nc.load(copy.deepcopy(model), tmp_path / "model")(x).equal(small(x))
    assert not any(map(rounded_sides, nc.dequantize(small).modules()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_range_includes_the_relu6_after_it(monkeypatch):
    block = mobile.on_bytes(monkeypatch, "onnxruntime", *mobile.network()).model[2]
    scale, zero_point = block[0].weight.output_range
    assert (zero_point, 255 * scale <= 6.001) == (0, True)
    assert block[3].weight.input_range.equal(block[0].weight.output_range)


def test_the_refit_sees_rounded_inputs(monkeypatch):
    seen = {}

    class Values(nc.Statistic):
        observes = "inputs"

        def update(self, value):
            self.sums["values"] = value.unique()

    class Watching(nc.WeightRounder):
        statistics = {"values": Values}

        def round(self, weight, grid, layer):
            seen[layer.name] = len(layer.statistics["values"]["values"])
            return grid.nearest(weight, scales := grid.scales(weight)), scales

    mobile.on_bytes(monkeypatch, "onnxruntime", *mobile.network(), algorithm=Watching)
    assert len(seen) == 8
    assert max(seen.values()) <= 256


def with_one_loud_channel(activation):
    model, batches = mobile.network(activation)
    norm, reader = model[2][1], model[2][3]
    norm.weight[0] *= 300
    norm.bias[0] *= 300
    model[2][4].weight[0] = 0.001
    reader.weight[0] /= 300
    return model, batches


def test_a_tensor_that_one_range_cannot_hold_stays_float(monkeypatch):
    model, batches = with_one_loud_channel(nn.Hardswish)
    result = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches)
    assert {name for name, mode in modes(result).items() if mode is None} == {"2.0", "2.3"}
    assert result.report.fidelity.error < 0.1


def test_channels_are_equalised_across_a_relu(monkeypatch):
    model, batches = with_one_loud_channel(nn.ReLU)
    result = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches, activations="static")
    assert set(modes(result).values()) == {"static"}
    assert result.model[2][0].weight.mode.rounds_output
    assert result.report.fidelity.error < 0.15


def test_a_channel_that_never_fires_does_not_stop_the_equalising(monkeypatch):
    model, batches = with_one_loud_channel(nn.ReLU)
    model[2][1].bias.data[-1] = -1e4
    result = mobile.on_bytes(monkeypatch, "onnxruntime", model, batches, activations="static")
    assert result.report.fidelity.error < 0.15


def test_the_cut_is_the_cheapest_of_all_choices():
    layers = [nn.Conv2d(width, 2 * width, 3, padding=1) for width in (2, 4, 8, 16, 32, 64)]
    model, x = nn.Sequential(*layers), torch.randn(1, 2, 24, 24)
    graph = Graph(Flow(model, lambda m: m(x)), find_targets(model, []))
    steps, costs = [step for step in graph.steps if step.target], ONNXRUNTIME
    noise = dict(zip(graph.activations, [0, 0, 0, 0, 0, 3e-3, 0][::-1], strict=False))

    def time(step, is_on_bytes):
        return costs.steps[step.kind][is_on_bytes].of(step.outputs[0].size, step.macs)

    def cost(chosen):
        total = sum(time(s, s in chosen) for s in steps)
        price = 10 * sum(min(time(s, 0), time(s, 1)) for s in steps)
        for activation, squared_error in noise.items():
            kinds = {s in chosen for s in activation.steps} | (
                set() if activation.maker else {False}
            )
            total += (len(kinds) > 1) * (costs.call + costs.conversion * activation.size)
            total += (True in kinds) * price * squared_error
        return total

    choices = (set(c) for n in range(7) for c in itertools.combinations(steps, n))
    best = min(choices, key=cost)
    assert 0 < len(best) < len(steps)
    assert place(graph, costs, noise, steps, (), 1) == best


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish, nn.SiLU])
def test_in_torch_a_depthwise_layer_takes_the_bytes_of_its_activation(activation):
    model, batches = mobile.network(activation)
    small, x = nc.quantize(model, batches[0], batches, activations="static").model, batches[1]
    assert [small[2][i].weight.mode.outputs_uint8 for i in (0, 3, 6)] == [True, True, False]
    through_floats = small(x.clone().requires_grad_()).detach()
    assert error(small(x), through_floats) < 0.01
    assert error(small(x), model(x)) < 0.1


def test_a_relu_that_never_fired_gets_a_usable_range(monkeypatch):
    model, batches = mobile.network(nn.ReLU, is_gated=True)
    model[2][6].weights[0].bias.fill_(-99)
    result = mobile.on_bytes(monkeypatch, "executorch", model, batches, activations="static")
    weight = result.model[2][6].weights[0].weight
    assert (weight.scales * weight.input_range[0] / weight.output_range[0]).max() < 256
