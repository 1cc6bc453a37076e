"""Quantisation-aware training."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nni_compress as nc
from tests import zoo
from tests.formats.test_onnx import in_onnxruntime
from tests.quantizers.support import error
from tests.support import (
    assert_same,
    cnn,
    default,
    images,
    sgd,
    snapshot,
    traces_of_pruning,
    train,
    zeros,
)
from tests.surgery.support import Net

FOUR_BITS = [{"op_types": ["default"], "quant_bits": 4, "group_size": None}]
EXAMPLE = images()[0][0]


def started(config_list=FOUR_BITS, **options):
    torch.manual_seed(0)
    optimizer = sgd(model := cnn())
    quantizer = nc.QATQuantizer(model, config_list, optimizer, **options)
    return quantizer.compress(), optimizer, quantizer


@pytest.mark.parametrize("example", [EXAMPLE, None], ids=["folded", "plain"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"quant_bits": 4, "group_size": None},
        {"quant_bits": 4, "group_size": 18, "quant_types": ["weight"]},
        {"quant_types": ["weight", "input", "output"]},
    ],
    ids=str,
)
def test_convert_gives_what_was_simulated(keys, example):
    model, optimizer, quantizer = started([{"op_types": ["default"]} | keys], dummy_input=example)
    model.bn1.weight.data[:3] = torch.tensor([-1, 0, 2])
    train(model, optimizer, images(8))
    with torch.no_grad():
        x = torch.randn(64, 4, 5, 5)
        simulated, converted = model.eval()(x), quantizer.convert().model
        rounding = error(quantizer.finalize()(x), simulated)
    assert error(converted(x), simulated) < rounding / 10
    assert isinstance(converted.bn1, nn.Identity) == (
        example is not None and "output" not in str(keys)
    )
    assert traces_of_pruning(model) == traces_of_pruning(converted) == []


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_a_transformer_converts_to_what_was_simulated(name):
    model = zoo.build(name)
    x, optimizer = zoo.inputs_for(model, 8), sgd(model, 0.01)
    quantizer = nc.QATQuantizer(model, FOUR_BITS, dummy_input=x)
    for _ in range(2):
        zoo.run(quantizer.compress(), x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        assert error(zoo.run(quantizer.convert().model, x), zoo.run(model.eval(), x)) < 0.01


def test_a_range_is_learned():
    """Its first batch has an outlier, which makes the range ten times too wide."""
    model, losses = nn.Linear(16, 16), []
    teacher, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0)
    quantizer = nc.QATQuantizer(model, [{"op_types": ["Linear"]}])
    quantizer.compress()(torch.tensor([-40.0, 40] * 8))
    for _ in range(600):
        optimizer.step()
        (loss := (model(x := torch.randn(256, 16)) - teacher(x)).square().mean()).backward()
        losses.append(loss.item())
    assert sum(losses[-20:]) < sum(losses[:20]) / 3


def test_nothing_is_rounded_before_the_start_step():
    model, optimizer, _ = started([FOUR_BITS[0] | {"quant_start_step": 3}])
    for step, batch in enumerate(images(5)):
        plain = copy.deepcopy(model).eval()
        assert model.eval()(EXAMPLE).equal(plain(EXAMPLE)) == (step < 3)
        train(model.train(), optimizer, [batch])


def test_validation_moves_no_range_and_a_resumed_run_ends_the_same():
    model, optimizer, quantizer = started()
    train(model, optimizer, images(6))
    expected = snapshot(model), quantizer.state_dict()["layers"]

    model, optimizer, quantizer = started()
    for batch in images(6)[:3]:
        model.eval()(100 * EXAMPLE)
        train(model.train(), optimizer, [batch])
    torch.save([each.state_dict() for each in (model, optimizer, quantizer)], file := io.BytesIO())
    model, optimizer, quantizer = parts = started()
    for each, state in zip(parts, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    train(model, optimizer, images(6)[3:])
    assert_same((snapshot(model), quantizer.state_dict()["layers"]), expected)


def test_a_pruners_zeros_last_through_training_and_conversion():
    model, optimizer, quantizer = started(dummy_input=EXAMPLE)
    nc.LevelPruner(model, default(0.75)).compress()
    train(model, optimizer, images(5))
    assert zeros(model.conv2.weight) == 0.75 * model.conv2.weight.numel()
    assert not quantizer.convert().model.conv2.weight[model.conv2.weight == 0].any()


def test_bad_states_and_an_early_conversion_are_refused():
    _, _, quantizer = started()
    with pytest.raises(nc.ConfigError, match="no optimizer step"):
        quantizer.convert()
    with pytest.raises(nc.ConfigError, match="upgrade"):
        quantizer.load_state_dict(quantizer.state_dict() | {"version": 2})
    with pytest.raises(nc.ConfigError, match="differ in 'conv1.weight'"):
        started([{"op_types": ["default"]}])[2].load_state_dict(quantizer.state_dict())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_weight_that_another_module_applies_is_simulated_also_when_recomputed(use_reentrant):
    inner = Net(lambda m, x: nn.functional.linear(x, m.fc.weight), fc=nn.Linear(16, 16))
    model = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=use_reentrant), inner=inner)
    quantizer, optimizer = nc.QATQuantizer(model, FOUR_BITS), sgd(model, 0.01)
    for _ in range(3):
        quantizer.compress()(
            x := torch.randn(32, 16, requires_grad=True)
        ).square().mean().backward()
        optimizer.step()
    assert error(quantizer.convert().model(x).detach(), model(x).detach()) < 1e-4


def test_a_pruner_collects_its_statistics_meanwhile():
    model, optimizer, _ = started()
    nc.TaylorFOWeightFilterPruner(
        model, [{"op_names": ["conv1"], "sparsity": 0.5}], optimizer, 2
    ).compress()
    nc.OneshotPruner(model, [{"op_names": ["conv2"], "sparsity": 0.5}], "wanda").compress()
    train(model, optimizer, images(4))
    assert [zeros(m.weight) / m.weight.numel() for m in (model.conv1, model.conv2)] == [0.5, 0.5]


NNI_CONFIGS = {
    "output of a ReLU": [
        {"quant_types": ["weight"], "quant_bits": {"weight": 8}, "op_types": ["Conv2d", "Linear"]},
        {"quant_types": ["output"], "quant_bits": 8, "quant_start_step": 2, "op_types": ["ReLU"]},
    ],
    "input alone": [{"quant_types": ["input"], "quant_bits": {"input": 8}, "op_names": ["conv2"]}],
    "one entry for each": [
        {"quant_types": ["weight"], "quant_bits": 8, "op_names": ["conv1", "fc"]},
        {"quant_types": ["input"], "quant_bits": 8, "op_names": ["conv1"]},
        {"quant_types": ["output"], "quant_bits": 8, "op_names": ["relu2", "fc"]},
    ],
}


@pytest.mark.parametrize("name", NNI_CONFIGS)
def test_nnis_configs_round_the_same_in_every_format(name, tmp_path):
    model, optimizer, quantizer = started(NNI_CONFIGS[name], dummy_input=EXAMPLE)
    train(model, optimizer, images(8))
    started(NNI_CONFIGS[name])[2].load_state_dict(quantizer.state_dict())
    with torch.no_grad():
        x = torch.randn(64, 4, 5, 5)
        simulated, converted = model.eval()(x), quantizer.convert().model
        rounding = error(quantizer.finalize()(x), simulated)
    nc.save(converted, tmp_path / "small")
    nc.export_onnx(converted, EXAMPLE, tmp_path / "small.onnx")
    forms = converted, nc.load(cnn(), tmp_path / "small"), pickle.loads(pickle.dumps(converted))
    assert all(error(each.eval()(x).detach(), simulated) < rounding / 5 for each in forms)
    assert error(in_onnxruntime(tmp_path / "small.onnx", input=x), simulated) < 0.02
    assert traces_of_pruning(model) == traces_of_pruning(nc.dequantize(converted)) == []


def test_a_rounded_relu_gives_bytes():
    model, optimizer, quantizer = started(NNI_CONFIGS["output of a ReLU"])
    train(model, optimizer, images(4))
    values = quantizer.convert().model[:3](torch.randn(512, 4, 5, 5)).unique()
    assert 100 < len(values) <= 256
