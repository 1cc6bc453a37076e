"""Dropping whole experts, under each way of routing that transformers has."""

import copy
import pickle

import pytest
import torch
import transformers

import nni_compress as nc
from nni_compress.calibration.mixtures import ExpertUse
from nni_compress.layers.routers import find_mixtures
from nni_compress.maskers import RefitFilterMasker
from tests import zoo

SIZES = zoo.TOKENS | {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}
NARROW = {"moe_intermediate_size": 16}
GROUPED = NARROW | {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "granitemoe": {"num_local_experts": 8, "residual_multiplier": 0.5},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": NARROW | {"num_experts": 8, "shared_expert_intermediate_size": 8},
    "qwen3_moe": NARROW | {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},  # its router has a bias
    "phimoe": {"num_local_experts": 8},  # its router is an nn.Linear
    "ernie4_5_moe": NARROW | {"moe_num_experts": 8, "moe_k": 2, "moe_layer_start_index": 0},
    "glm4_moe": GROUPED | {"head_dim": 8},
    "deepseek_v3": GROUPED | LATENT | {"v_head_dim": 8},
    "minimax_m2": {"num_local_experts": 8, "head_dim": 8},  # the router is handed its bias
}
HALF = [{"unit": "experts", "sparsity": 0.5}]


def build(name="mixtral"):
    config = transformers.AutoConfig.for_model(name, **SIZES, **FAMILIES[name])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for mixture in find_mixtures(model):
        torch.nn.init.normal_(mixture.weight, std=0.3)
        for bias in mixture.vectors:
            torch.nn.init.normal_(bias, -1)  # so that a masked expert's zero would beat them
    return model


def tokens(count=4):
    return [{"input_ids": torch.randint(3, 50, (8, 24))} for _ in range(count)]


def masked_experts(model):
    return [(~each.experts.down_proj.flatten(1).any(1)).tolist() for each in find_mixtures(model)]


@torch.no_grad()
def routed_to_masked(model, batch):
    counts = []
    for mixture, flags in zip(find_mixtures(model), masked_experts(model), strict=True):
        count = lambda _, args, flags=flags: counts.append(torch.tensor(flags)[args[1]].sum())  # noqa: E731
        mixture.experts.register_forward_pre_hook(count)
    model(**batch)
    return int(sum(counts))


@torch.no_grad()
def error(model, dense, batch):
    return float((model(**batch).logits - dense(**batch).logits).square().mean())


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_family_shrinks_generates_and_reloads(name, tmp_path):
    model, (example, other) = build(name), tokens(2)
    nc.L1FilterPruner(model, HALF, dummy_input=example).compress()
    assert list(map(sum, masked_experts(model))) == [4, 4]
    assert routed_to_masked(copy.deepcopy(model), other) == 0

    small, expected = nc.shrink(model, example).model, model(**other).logits
    assert [len(each.experts.down_proj) for each in find_mixtures(small)] == [4, 4]
    assert zoo.relative_error(small(**other).logits, expected) < 1e-5
    assert b"nni_compress" not in pickle.dumps(small)
    options = {"max_new_tokens": 5, "do_sample": False}
    prompt = other["input_ids"][:1, :4]
    assert small.generate(prompt, **options).equal(
        model.generate(prompt, use_cache=False, **options)
    )

    assert nc.export_pretrained(small, tmp_path / "folder").padding == 0
    nc.save(small, tmp_path / "small")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    for loaded in (stock, nc.load(build(name), tmp_path / "small")):
        assert zoo.relative_error(loaded(**other).logits, expected) < 1e-5


@pytest.mark.parametrize("masker", ["l2", "fpgm", "taylorfo", "mean_activation", "random_filter"])
def test_any_masker_scores_them(masker):
    model, batches = build(), tokens()
    pruner = nc.OneshotPruner(model, HALF, masker, dummy_input=batches[0])
    pruner.compress(batches, loss=lambda outputs, _: outputs.logits.square().mean())
    assert [row.units for row in pruner.report()] == ["4/8 experts"] * 2


@pytest.mark.parametrize("masker", ["l1", "reap", "refit_filter"])
def test_the_expert_that_adds_least_goes(masker):
    model, batches = build(), tokens()
    find_mixtures(model)[0].experts.down_proj.data[5] *= 0.01
    config = [{"unit": "experts", "op_names": ["*.0.*"], "sparsity": 1 / 8}]
    nc.OneshotPruner(model, config, masker, dummy_input=batches[0]).compress(batches)
    assert masked_experts(model) == [[index == 5 for index in range(8)], [False] * 8]


def test_reap_keeps_a_strong_expert_that_is_rarely_used():
    model = build()
    pruner = nc.OneshotPruner(model, HALF, "reap", dummy_input=tokens(1)[0])
    layer = pruner.get_modules_wrapper()[0]
    layer.ref.tensor.data = torch.eye(32, 16).expand(8, -1, -1)  # an output is as long as its input
    neurons = torch.zeros(100, 8, 16)
    neurons[:, 0, 0], neurons[:2, 1, 0] = 1, 3
    (use := ExpertUse(layer)).update(neurons.flatten(1))
    assert pruner.masker.score_experts(use)[:3].tolist() == [1, 3, 0]
    assert RefitFilterMasker(model, pruner).score_experts(use)[:3].tolist() == [100, 18, 0]


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "qwen2_moe", "glm4_moe"])
def test_the_refit_beats_the_same_cut_without_it(name):
    dense, (*batches, held_out) = build(name), tokens(17)
    pruner = nc.OneshotPruner(copy.deepcopy(dense), HALF, "reap", dummy_input=batches[0])
    refitted, plain = pruner.compress(batches), copy.deepcopy(dense)
    pruner.apply_masks(plain)
    assert routed_to_masked(copy.deepcopy(plain), held_out) == 0
    assert error(refitted, dense, held_out) < 0.8 * error(plain, dense, held_out)


@pytest.mark.parametrize("masker", ["l1", "reap"])
def test_they_go_gradually_in_training(masker):
    model, batches = build().train(), tokens(8)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    config = [{"unit": "experts", "final_sparsity": 0.5, "end_step": 6, "frequency": 2}]
    nc.AGPPruner(
        model, config, optimizer, pruning_algorithm=masker, dummy_input=batches[0]
    ).compress()
    counts = []
    for batch in batches:
        optimizer.zero_grad()
        model(**batch, labels=batch["input_ids"], output_router_logits=True).loss.backward()
        optimizer.step()
        counts.append(sum(masked_experts(model)[0]))
    assert counts == sorted(counts)
    assert set(counts) > {0, 4}
    small = nc.shrink(nc.finalize(model).eval(), batches[0]).model
    assert error(small, model, batches[1]) < 1e-10
    assert small(**batches[1], output_router_logits=True).aux_loss.isfinite()


@pytest.mark.parametrize("masker", ["l1", "refit_filter"])
def test_experts_neurons_and_the_hidden_width_go_together(masker):
    model, batches = build("qwen3_moe"), tokens()
    config = [
        *HALF,
        {"unit": "hidden", "sparsity": 0.25},
        {"op_types": ["default"], "sparsity": 0.5},
    ]
    nc.OneshotPruner(model, config, masker, dummy_input=batches[0]).compress(batches)
    small = nc.shrink(model, batches[0]).model
    assert find_mixtures(small)[1].experts.down_proj.shape == (4, 24, 8)
    assert error(small, model, batches[1]) < 1e-10


@pytest.mark.parametrize(("name", "least"), [("mixtral", 2), ("glm4_moe", 4)])
def test_the_router_keeps_as_many_as_it_needs(name, least):
    model, (example,) = build(name), tokens(1)
    pruner = nc.L1FilterPruner(model, [{"unit": "experts", "sparsity": 0.9}], dummy_input=example)
    small = nc.shrink(pruner.compress(), example).model
    assert len(find_mixtures(small)[0].weight) == least
    assert all(f"the router needs {least} experts" in row.note for row in pruner.report())


def test_masked_experts_stay_unused_wherever_the_model_goes(tmp_path):
    model, (example, other) = build(), tokens(2)
    nc.finalize(nc.L1FilterPruner(model, HALF, dummy_input=example).compress())
    nc.save(model, tmp_path / "masked")
    (fresh := build()).load_state_dict(model.state_dict())
    twins = (
        pickle.loads(pickle.dumps(model)),
        nc.load(build(), tmp_path / "masked"),
        nc.shrink(fresh, example).model,
        torch.compile(model, backend="eager"),
    )
    assert max(error(twin, model, other) for twin in twins) < 1e-10
    with pytest.raises(nc.ConfigError, match="masked experts.*shrink the model first"):
        nc.export_pretrained(model, tmp_path / "folder")


def test_a_router_that_would_still_choose_them_is_refused_by_name():
    class TableRouter(torch.nn.Linear):
        def forward(self, x):
            chosen = torch.arange(2 * len(x)).view(-1, 2) % 8
            return (logits := super().forward(x)), logits.gather(1, chosen).softmax(1), chosen

    model, (example,) = build(), tokens(1)
    model.model.layers[1].mlp.gate = TableRouter(32, 8, bias=False)
    pruner = nc.L1FilterPruner(model, HALF, dummy_input=example)
    assert list(map(sum, masked_experts(pruner.compress()))) == [4, 0]
    assert "the router of 'model.layers.1.mlp.experts'" in list(pruner.report())[1].note


@pytest.mark.parametrize(
    ("masker", "config", "is_traced", "message"),
    [
        ("level", HALF, True, "doesn't score filters"),
        ("l1", HALF, False, "pass dummy_input"),
        ("l1", [HALF[0] | {"op_types": ["Linear"]}], True, "matches no experts"),
        ("l1", [{"unit": "expert", "sparsity": 0.5}], True, "'experts'"),
    ],
)
def test_a_config_that_cannot_work_says_why(masker, config, is_traced, message):
    with pytest.raises(nc.ConfigError, match=message):
        nc.OneshotPruner(build(), config, masker, dummy_input=tokens(1)[0] if is_traced else None)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("unit", ["experts", "hidden"])
def test_choices_that_rounding_tips_do_not_stop_a_cut_in_bfloat16(name, unit):
    model, example = build(name).bfloat16(), {"input_ids": torch.randint(3, 50, (64, 24))}
    nc.L1FilterPruner(model, [{"unit": unit, "sparsity": 0.25}], dummy_input=example).compress()
    for mixture in find_mixtures(nc.shrink(model, example).model):
        assert mixture.weight.shape == ((6, 32) if unit == "experts" else (8, 24))


def test_a_router_that_chooses_otherwise_when_shrunk_keeps_its_experts(monkeypatch):
    model, (example,) = build().bfloat16(), tokens(1)
    router = type(find_mixtures(model)[0].router)

    def forward(self, x, forward=router.forward):
        logits, gates, chosen = forward(self, x)
        return logits, gates, chosen if len(self.weight) == 8 else 3 - chosen

    monkeypatch.setattr(router, "forward", forward)
    nc.L1FilterPruner(model, HALF, dummy_input=example).compress()
    with pytest.warns(UserWarning, match="stay"):
        small = nc.shrink(model, example).model
    assert [len(each.weight) for each in find_mixtures(small)] == [8, 8]
