import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import nni_compress as nc
from nni_compress.layers.dropped import DroppedBranch
from nni_compress.surgery.depth import drop_edits, find_parts, skipping
from nni_compress.surgery.edits import Surgery
from tests import zoo

pytestmark = pytest.mark.filterwarnings("ignore:the compressed model is badly damaged")

DEEP = zoo.SMALL | zoo.TOKENS | {"num_hidden_layers": 4, "initializer_range": 0.1}
SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "llama": ("LlamaForCausalLM", DEEP | {"num_key_value_heads": 2}),
    "gpt2": ("GPT2LMHeadModel", DEEP),
    "neox": ("GPTNeoXForCausalLM", DEEP),
    "gemma2": ("Gemma2ForCausalLM", DEEP | SLIDING | {"num_key_value_heads": 2, "head_dim": 16}),
    "bart": ("BartForConditionalGeneration", zoo.SEQ2SEQ | {"init_std": 0.2}),
    "t5": ("T5ForConditionalGeneration", zoo.T5 | {"decoder_start_token_id": 0, "num_layers": 3}),
}


def build(name):
    torch.manual_seed(0)
    return zoo.from_transformers(*copy.deepcopy(MODELS[name])).eval()


def steps_of_generation(model, inputs, **options):
    prompt = {"input_ids": inputs["input_ids"][1:], "max_new_tokens": 4, "min_new_tokens": 4}
    result = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits)


@pytest.mark.filterwarnings("ignore:The config can't express")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_files_and_the_cache_follow_dropped_blocks_and_branches(tmp_path, name):
    model = build(name)
    inputs = zoo.inputs_for(model)
    parts = find_parts(model, inputs)
    blocks = [part for part in parts if part.is_block]
    chosen = [blocks[1], blocks[-2 if len(blocks) > 4 else -1]]
    first = [part for part in parts if not part.is_block and part.stack == blocks[-1].stack][:1]
    assert first or name == "t5"
    with skipping(model, chosen + first):
        expected = zoo.run(model, inputs)
    small = Surgery(drop_edits(model, chosen + first)).on_copy(model)
    assert zoo.relative_error(expected, zoo.run(model, inputs)) > 0.01

    nc.save(small, tmp_path / "file")
    nc.export_pretrained(small, tmp_path / "folder")
    loaded = nc.load(build(name), tmp_path / "file")
    stock = type(model).from_pretrained(tmp_path / "folder")
    from_new_config = nc.load(type(model)(stock.config).eval(), tmp_path / "file")
    uncached = steps_of_generation(small, inputs, use_cache=False)
    for each in (small, loaded, stock, from_new_config, pickle.loads(pickle.dumps(small))):
        assert zoo.relative_error(zoo.run(each, inputs), expected) < 1e-5
        assert zoo.relative_error(steps_of_generation(each, inputs), uncached) < 1e-4
    assert model.config.to_dict() == build(name).config.to_dict()


def quiet_llama():
    """Its second block and its last attention do almost nothing."""
    model = build("llama")
    layers = model.model.layers
    for layer in (layers[1].self_attn.o_proj, layers[1].mlp.down_proj, layers[3].self_attn.o_proj):
        layer.weight.data *= 0.01
    return model, list(torch.randint(100, (8, 8, 24)))


def test_the_parts_that_do_least_are_dropped():
    model, batches = quiet_llama()
    result = nc.auto_compress(model, batches[0], batches, params=0.7, methods=("depth",))
    layers = result.model.model.layers
    assert len(layers) == result.model.config.num_hidden_layers == 3
    assert layers[1].mlp.up_proj.weight.equal(model.model.layers[2].mlp.up_proj.weight)
    assert isinstance(layers[2].self_attn, DroppedBranch)
    assert result.report.reached["params"] <= 0.7
    assert {row.name for row in result.report} == {"model.layers.1", "model.layers.3.self_attn"}
    assert result.report.fidelity.value == pytest.approx(1, abs=0.01)


def test_with_width_too_depth_is_taken_only_where_it_measures_better():
    model, batches = quiet_llama()
    options = {"params": 0.75, "methods": ["depth", "width"], "uniform": True}
    small = nc.auto_compress(model, batches[0], batches, **options).model
    assert small.config.num_hidden_layers == 3
    assert small.config.intermediate_size < 128
    options["params"] = 0.9
    assert (
        len(nc.auto_compress(build("llama"), batches[0], batches, **options).model.model.layers)
        == 4
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))

    def forward(self, x):
        return x + self.inner(x)


def test_mending_closes_most_of_the_gap_and_keeps_zeros():
    model, batches = nn.Sequential(*(Residual() for _ in range(3))), list(torch.randn(9, 256, 8))
    model[2].inner[2].weight.data[:, :4] = 0
    x, config_list = batches.pop(), [{"op_names": ["0.*"]}]
    options = {"params": 0.7, "methods": "depth", "config_list": config_list}
    small = nc.auto_compress(model, x, batches, **options).model
    assert (small(x) - model(x)).norm() < 0.3 * (model[1:](x) - model(x)).norm()
    assert not small[-1].inner[2].weight[:, :4].any()


def test_a_resnet_loses_only_blocks_that_keep_their_shape():
    model = zoo.build("resnet18").eval()
    parts = find_parts(model, torch.randn(1, 3, 32, 32))
    assert [p.name for p in parts if p.is_block] == [
        "layer1.0",
        *(f"layer{i}.1" for i in range(1, 5)),
    ]


@pytest.mark.parametrize(
    ("methods", "message"),
    [("depth", "no stack of blocks"), ("sparsity", "can't reduce params"), ("dept", "'depth'")],
)
def test_methods_that_cant_help_are_explained(methods, message):
    model, batches = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), [torch.randn(32, 8)]
    with pytest.raises(nc.ConfigError, match=message):
        nc.auto_compress(model, batches[0], batches, params=0.5, methods=methods)


def test_whisper_keeps_the_heads_that_time_its_words():
    model = zoo.build("whisper").eval()
    model.generation_config.alignment_heads = [[0, 1], [1, 2]]
    parts = [
        p for p in find_parts(model, zoo.inputs_for(model)) if p.name.endswith("decoder.layers.0")
    ]
    small = Surgery(drop_edits(model, parts)).on_copy(model)
    assert small.generation_config.alignment_heads == [[0, 2]]
    assert (small.config.encoder_layers, small.config.decoder_layers) == (2, 1)
    assert isinstance(small.generation_config, transformers.GenerationConfig)


def test_a_hybrid_keeps_the_attention_block_that_its_cache_needs():
    kinds = {"layer_types": ["conv", "conv", "full_attention", "conv"], "num_key_value_heads": 2}
    model = zoo.from_transformers("Lfm2ForCausalLM", DEEP | kinds).eval()
    parts = find_parts(model, inputs := zoo.inputs_for(model))
    assert [part.name[-1] for part in parts if part.is_block] == ["0", "1", "3"]
    for part in parts:
        small = Surgery(drop_edits(model, [part])).on_copy(model)
        cached, plain = (
            steps_of_generation(small, inputs, use_cache=each) for each in (True, False)
        )
        assert zoo.relative_error(cached, plain) < 1e-4


def test_a_static_cache_that_is_allocated_early_takes_a_dropped_attention():
    inputs = zoo.inputs_for(model := build("llama"))
    parts = [part for part in find_parts(model, inputs) if part.name.endswith("0.self_attn")]
    small = Surgery(drop_edits(model, parts)).on_copy(model)
    options = {"cache_implementation": "static", "prefill_chunk_size": 4, "disable_compile": True}
    static, plain = (
        steps_of_generation(small, inputs, **options),
        steps_of_generation(small, inputs),
    )
    assert zoo.relative_error(static, plain) < 1e-4


EXPERTS = DEEP | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Glm4MoeForCausalLM", {"n_routed_experts": 4}, {"first_k_dense_replace": (2, 1)}),
        ("Qwen3MoeForCausalLM", {"num_experts": 4}, {"mlp_only_layers": ([0, 2], [1])}),
    ],
)
@torch.no_grad()
def test_keys_that_count_blocks_by_index_follow(name, settings, expected, tmp_path):
    ((key, (before, after)),) = expected.items()
    model = zoo.from_transformers(name, EXPERTS | settings | {key: before}).eval()
    inputs = zoo.inputs_for(model)
    first = next(part for part in find_parts(model, inputs) if part.is_block)
    small = Surgery(drop_edits(model, [first])).on_copy(model)
    small.save_pretrained(tmp_path)
    stock = type(model).from_pretrained(tmp_path)
    assert (first.name, getattr(stock.config, key)) == ("model.layers.0", after)
    assert steps_of_generation(stock, inputs).allclose(
        steps_of_generation(small, inputs), atol=1e-5
    )
