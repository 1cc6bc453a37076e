"""Cutting the width that norms span."""

import copy

import pytest
import timm
import torch

import nni_compress as nc
from nni_compress.execution.tensors import index_tensors
from nni_compress.graph.analysis import analyse
from nni_compress.graph.groups import Role
from tests import zoo
from tests.support import default
from tests.surgery.support import assert_computes_the_same

HIDDEN = [{"unit": "hidden", "sparsity": 0.5}]
DECODER = zoo.SMALL | zoo.TOKENS | {"num_key_value_heads": 2, "head_dim": 16}
CONVNEXT = {"hidden_sizes": [16, 32], "depths": [2, 2], "num_stages": 2, "num_labels": 10}
MODELS = zoo.TRANSFORMERS | {
    "llama": ("LlamaForCausalLM", DECODER | {"rms_norm_eps": 1e-3}),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gemma3": ("Gemma3ForCausalLM", DECODER),  # its norms add 1 to their weights
    "neox": ("GPTNeoXForCausalLM", zoo.SMALL),  # its head has no bias to take its norm's
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 2}),
    "convnext": ("ConvNextForImageClassification", CONVNEXT),
    "convnext_v2": ("ConvNextV2ForImageClassification", CONVNEXT),
}


def build(name):
    model = zoo.from_transformers(*MODELS[name])
    return zoo.enliven(model, zoo.inputs_for(model))


def masked(model, config, masker="l1", calibration=None):
    example = zoo.inputs_for(model)
    return nc.OneshotPruner(model, config, masker, dummy_input=example).compress(calibration)


def shrunk_inexactly(model):
    with pytest.warns(UserWarning, match="isn't exact.*LayerNorm"):
        return nc.shrink(model, zoo.inputs_for(model), exact=False)


def assert_reloads(small, name, folder, *, by_stock_loader):
    nc.save(small, folder / "small")
    loaded, inputs = [nc.load(build(name), folder / "small")], zoo.inputs_for(small)
    if by_stock_loader:
        assert nc.export_pretrained(small, folder / "stock").padding == 0
        loaded.append(type(small).from_pretrained(folder / "stock"))
    for each in loaded:
        assert zoo.relative_error(zoo.run(each, inputs), zoo.run(small, inputs)) < 1e-3


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3"])
def test_under_rms_norm_half_of_everything_goes_exactly(name, tmp_path):
    model = masked(build(name), [*HIDDEN, *default(0.5)])
    small = nc.shrink(model, zoo.inputs_for(model)).model
    assert small.get_input_embeddings().weight.shape == (100, 32)
    assert zoo.parameters(small) < 0.33 * zoo.parameters(model)
    assert_computes_the_same(small, model, zoo.inputs_for(model, 3, 9))
    assert_reloads(small, name, tmp_path, by_stock_loader=name in ("llama", "qwen3"))


@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "vit", "convnext", "convnext_v2"])
def test_under_layer_norm_it_goes_on_request_and_the_difference_is_reported(name, tmp_path):
    model = masked(build(name), [*default(0.5), *HIDDEN])
    exact = nc.shrink(model, zoo.inputs_for(model))
    assert "only exact=False removes any" in str(exact.report)
    result = shrunk_inexactly(model)
    assert result.report.difference > 1e-3
    assert zoo.parameters(result.model) < 0.4 * zoo.parameters(model) < zoo.parameters(exact.model)
    assert_reloads(result.model, name, tmp_path, by_stock_loader=True)


@pytest.mark.parametrize("name", ["llama", "bert", "convnext"])
def test_it_stays_unless_it_is_asked_for(name):
    model = masked(build(name), default(0.5))
    result = nc.shrink(model, zoo.inputs_for(model), exact=False)
    assert "Norm" in str(result.report)
    norms = [each for each in result.model.modules() if "Norm" in type(each).__name__]
    assert {len(each.weight) for each in norms} == ({16, 32} if name == "convnext" else {64})


@pytest.mark.parametrize("name", ["llama", "vit", "bert"])
@pytest.mark.filterwarnings("ignore:The cut isn't exact")
@torch.no_grad()
def test_the_refit_is_for_the_shrunk_model(name):
    dense, errors = build(name), []
    *batches, held_out = (zoo.inputs_for(dense, 32, 16) for _ in range(9))
    for masker in ("refit_filter", "l1"):
        model = masked(
            copy.deepcopy(dense), [{"unit": "hidden", "sparsity": 0.25}], masker, batches
        )
        small = nc.shrink(model, batches[0], exact=False).model
        errors.append((zoo.run(small, held_out) - zoo.run(dense, held_out)).square().mean())
    assert errors[0] < 0.6 * errors[1]


def test_a_width_that_the_config_cannot_express_is_not_padded(tmp_path):
    small = shrunk_inexactly(masked(build("bert"), HIDDEN)).model
    with pytest.raises(nc.ConfigError, match="zeros would change that norm's statistics"):
        nc.export_pretrained(small, tmp_path / "folder")


def test_a_width_that_is_the_output_stays():
    model = zoo.from_transformers("BertModel", zoo.SMALL)
    pruner = nc.L1FilterPruner(model, HIDDEN, dummy_input=zoo.inputs_for(model))
    pruner.compress()
    assert {row.note for row in pruner.report()} == {"they are the model's output"}


@pytest.mark.parametrize("name", ["convnextv2_atto", "convnextv2_tiny"])
def test_neurons_under_a_response_norm_go_exactly_and_unasked(name):
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32), "num_classes": 10}
    model = timm.create_model(name, **sizes)
    masked(zoo.enliven(model, zoo.inputs_for(model)), default(0.5))
    small = nc.shrink(model, zoo.inputs_for(model)).model
    assert len(small.stages[3].blocks[0].mlp.grn.weight) == 64
    assert_computes_the_same(small, model, zoo.inputs_for(model, 3))


@pytest.mark.parametrize("name", ["llama", "vit", "neox", "mixtral"])
@pytest.mark.filterwarnings("ignore:The cut isn't exact")
@torch.no_grad()
def test_a_rotation_changes_no_output_and_gathers_the_stream_in_few_channels(name):
    dense = build(name)
    *batches, unseen = (zoo.inputs_for(dense, 16, 16) for _ in range(5))
    basis = torch.linalg.qr(torch.randn(64, 24))[0]
    basis = torch.linalg.qr(basis - basis.mean(0))[0]
    groups = analyse(dense, batches[0], index_tensors(dense)).groups
    for member in next(group for group in groups if group.is_hidden).members:
        if member.role is not Role.CONSUMES and "norm" not in member.ref.name:
            rows = member.axis.first(member.ref.tensor)  # all that is written lies in 24 directions
            narrow = basis @ basis.T @ rows.reshape(len(rows) // 64, 64, -1)
            member.ref.tensor.copy_(member.axis.restore(narrow.reshape(rows.shape)))
    turned, errors = nc.rotate_hidden(dense, batches[0], batches), []
    assert zoo.relative_error(zoo.run(turned, unseen), zoo.run(dense, unseen)) < 1e-4
    for model in (turned, copy.deepcopy(dense)):
        small = nc.shrink(masked(model, HIDDEN, "refit_filter", batches), unseen, exact=False).model
        errors.append((zoo.run(small, unseen) - zoo.run(dense, unseen)).square().mean())
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize(
    ("name", "why"),
    [("qwen3", "is tied"), ("bert", "a norm follows a sum"), ("convnext", "more than linear")],
)
def test_a_stream_that_cannot_be_rotated_says_why(name, why):
    example = zoo.inputs_for(model := build(name))
    with pytest.raises(nc.ConfigError, match=why):
        nc.rotate_hidden(model, example, [example])
