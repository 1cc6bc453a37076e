"""Mixtures of experts, in each of the layouts that transformers has."""

import copy

import pytest
import torch
import transformers

import nni_compress as nc
from tests.support import default, zeros
from tests.zoo import relative_error

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 8,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},  # transposed, interleaved, with biases
}
EXPERTS = {"op_partial_names": ["experts"]}


def build(name, **settings):
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config, **settings).eval()


def tokens(count=4):
    return [{"input_ids": torch.randint(50, (8, 24))} for _ in range(count)]


def error(model, dense, batch):
    with torch.no_grad():
        return float((model(**batch).logits - dense(**batch).logits).square().mean())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_each_token_counts_the_experts_that_it_visits(implementation):
    model = build("mixtral", experts_implementation=implementation)
    report = nc.profile(model, tokens()[0])
    assert [row.macs for row in report if "experts" in row.name] == [192 * 2 * 3 * 32 * 64] * 2
    assert report.uncounted == ()


@pytest.mark.parametrize("name", MODELS)
def test_each_expert_loses_its_own_neurons(name, tmp_path):
    model, (example, other) = build(name), tokens(2)
    nc.L1FilterPruner(model, [EXPERTS | {"sparsity": 0.45}], dummy_input=example).compress()
    experts = model.model.layers[0].mlp.experts
    dead = (experts.down_proj == 0).all(2 if experts.is_transposed else 1)
    assert dead.sum(1).tolist() == [24] * 4  # 40 stay, which is a multiple of 8
    assert not dead[0].equal(dead[1])

    small = nc.shrink(model, example).model
    assert small.model.layers[0].mlp.experts.gate_up_proj.numel() == 4 * 80 * 32
    assert relative_error(small(**other).logits, model(**other).logits) < 1e-5
    nc.save(small, tmp_path / "small")
    assert nc.load(build(name), tmp_path / "small")(**other).logits.equal(small(**other).logits)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize(
    ("refitting", "plain"), [("refit", "level"), ("sparsegpt", "level"), ("refit_filter", "l1")]
)
def test_refitting_the_experts_beats_magnitude(name, refitting, plain):
    dense, (*batches, held_out) = build(name), tokens(9)
    config, errors = [EXPERTS | {"sparsity": 0.5}], []
    for masker in (refitting, plain):
        pruner = nc.OneshotPruner(copy.deepcopy(dense), config, masker, dummy_input=batches[0])
        errors.append(error(pruner.compress(batches), dense, held_out))
        assert zeros(pruner.model.model.layers[1].mlp.experts.down_proj) == 4 * 32 * 32
    assert errors[0] < errors[1]


@pytest.mark.parametrize("masker", ["level", "wanda"])
def test_default_selects_them_and_patterns_run_along_their_inputs(masker):
    model = build("gpt_oss")
    nc.OneshotPruner(model, [{"op_types": ["default"], "pattern": "2:4"}], masker).compress(
        tokens()
    )
    inputs_last = model.model.layers[0].mlp.experts.gate_up_proj.mT
    assert inputs_last.reshape(-1, 4).count_nonzero(1).unique().tolist() == [2]


@pytest.mark.parametrize("masker", ["apoz", "refit"])
def test_padding_reaches_no_expert(masker):
    def weights(filler):
        batch = {"input_ids": ids.masked_fill(~mask, filler), "attention_mask": mask}
        model = copy.deepcopy(dense)
        nc.OneshotPruner(model, default(0.5), masker, dummy_input=batch).compress([batch])
        return model.model.layers[0].mlp.experts.down_proj

    dense, ids, mask = build("mixtral"), torch.randint(50, (32, 24)), torch.rand(32, 24) < 0.6
    mask[:, 0] = True
    torch.testing.assert_close(weights(1), weights(2), atol=1e-3, rtol=0)


def test_a_budget_for_macs_is_really_met():
    model, batches = build("mixtral"), tokens()
    small = nc.auto_compress(model, batches[0], batches, macs=0.6).model
    for each in (model, small):  # then torch's own counter sees every product
        each.set_experts_implementation("eager")
    counts = []
    for each in (model, small):
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            each(**batches[0])
        counts.append(counter.get_total_flops())
    assert 0.5 < counts[1] / counts[0] <= 0.6
