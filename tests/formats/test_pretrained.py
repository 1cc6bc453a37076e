"""Configs follow the weights, and folders load with the stock `from_pretrained`."""

import pytest
import torch
import transformers
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.forking import run_forked
from tests.support import assert_same, default, mlp, snapshot
from tests.surgery.support import Net

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
TOKENS = {"input_ids": torch.arange(14).view(2, 7)}


def causal(name, **settings):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        name, **SIZES | heads | settings, initializer_range=0.2
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def shrunk(model, example, config_list=None):
    nc.L1FilterPruner(model, config_list or default(0.5), dummy_input=example).compress()
    return nc.shrink(model, example)


def unevenly(model, example):
    config_list = [
        {"op_types": ["default"], "op_names": [f"*.{i}.*"], "sparsity": s}
        for i, s in enumerate([0.75, 0.5])
    ]
    return shrunk(model, example, config_list)


def assert_reloads(model, folder, example):
    again = type(model).from_pretrained(folder)
    assert zoo.relative_error(zoo.run(again, example), zoo.run(model, example)) < 1e-5
    return again


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi", "phi3", "starcoder2"])
def test_the_config_follows_even_where_the_width_of_a_head_was_derived(name, tmp_path):
    result = shrunk(causal(name), TOKENS)
    assert "from_pretrained reads it" in result.report.notes[-1]
    result.model.save_pretrained(tmp_path)
    config = assert_reloads(result.model, tmp_path, TOKENS).config
    assert (config.num_attention_heads, config.intermediate_size, config.head_dim) == (4, 32, 4)
    nc.save(result.model, tmp_path / "small")
    assert nc.load(causal(name), tmp_path / "small").config.head_dim == 4


def test_sub_configs_follow(tmp_path):
    tower = SIZES | {"num_attention_heads": 4}
    vision = tower | {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=tower | {"eos_token_id": 2}, vision_config=vision)
    example = TOKENS | {"pixel_values": torch.randn(2, 3, 16, 16)}
    entries = [
        {"op_names": [f"{name}*.fc1"], "sparsity": s}
        for name, s in [("text", 0.5), ("vision", 0.25)]
    ]
    small = shrunk(transformers.CLIPModel(config).eval(), example, entries).model
    assert nc.export_pretrained(small, tmp_path).padding == 0
    again = transformers.CLIPModel.from_pretrained(tmp_path)
    assert again(**example).logits_per_text.equal(small(**example).logits_per_text)
    nc.save(small, tmp_path / "small")
    loaded = nc.load(transformers.CLIPModel(config), tmp_path / "small")
    assert loaded.text_model.config is loaded.config.text_config
    assert (
        loaded.config.vision_config.intermediate_size,
        config.vision_config.intermediate_size,
    ) == (48, 64)


def test_the_config_of_a_model_inside_a_wrapper_follows(tmp_path):
    model = Net(lambda m, x: m.inner(x).logits, inner=causal("llama"))
    result = shrunk(model, TOKENS["input_ids"])
    assert result.report.notes[-1].startswith("The config of 'inner' now has")
    with pytest.raises(nc.ConfigError, match="pass its part 'inner'"):
        nc.export_pretrained(result.model, tmp_path)
    result.model.inner.save_pretrained(tmp_path)
    assert_reloads(result.model.inner, tmp_path, TOKENS)


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "vit", "whisper"])
def test_uneven_widths_are_padded_to_the_widest_layer(name, tmp_path):
    dense = zoo.build(name).eval()
    example = zoo.inputs_for(dense)
    result = unevenly(dense, example)
    assert "can't express" in result.report.notes[-1]
    before = snapshot(result.model)
    with pytest.warns(UserWarning, match="zeros were added.*uniform=True"):
        report = nc.export_pretrained(result.model, tmp_path)
    again = assert_reloads(result.model, tmp_path, example)
    assert report.was_run
    assert report.params == zoo.parameters(again) < zoo.parameters(dense)
    assert report.padding == report.params - zoo.parameters(result.model)
    assert_same(snapshot(result.model), before)


@pytest.mark.filterwarnings("ignore:The config can't express")
@pytest.mark.parametrize(
    ("name", "settings"), [("phi3", {}), ("mixtral", {"num_local_experts": 4})]
)
def test_fused_and_stacked_weights_are_padded_in_their_own_dtype(name, settings, tmp_path):
    small = unevenly(causal(name, **settings), TOKENS).model
    nc.export_pretrained(small, tmp_path)
    assert assert_reloads(small, tmp_path, TOKENS).config.intermediate_size == 32
    nc.export_pretrained(small.bfloat16(), tmp_path)
    assert type(small).from_pretrained(tmp_path).dtype == torch.bfloat16


def test_whispers_alignment_heads_follow(tmp_path):
    model = zoo.build("whisper").eval()
    model.generation_config.alignment_heads = [[0, 3], [1, 0], [1, 2]]
    for layer, heads in zip(model.model.decoder.layers, [[0, 2], [0, 1]], strict=True):
        layer.encoder_attn.out_proj.weight.data.view(64, 4, 16)[:, heads] = 0
    small = nc.shrink(model, zoo.inputs_for(model)).model
    nc.save(small, tmp_path / "small")
    for each in (small, nc.load(zoo.build("whisper"), tmp_path / "small")):
        assert each.generation_config.alignment_heads == [[0, 1], [1, 0]]
    assert len(model.generation_config.alignment_heads) == 3


def test_a_folder_that_would_be_wrong_is_not_kept(tmp_path):
    nc.export_pretrained(model := causal("llama"), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model.model.layers[0].self_attn.scaling *= 3
    with pytest.raises(nc.ConfigError, match="would give other outputs"):
        nc.export_pretrained(model, tmp_path)
    model.model.layers[0].mlp.down_proj.bias = nn.Parameter(torch.ones(32))
    with pytest.raises(nc.ConfigError, match="down_proj.bias.*uniform=True"):
        nc.export_pretrained(model, tmp_path)
    with pytest.raises(nc.ConfigError, match="no model of transformers"):
        nc.export_pretrained(mlp(), tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


class TestUniform:
    def compress(self, name, **arguments):
        model = zoo.build(name).eval()
        batches = [zoo.inputs_for(model, batch=8, length=20) for _ in range(4)]
        return nc.auto_compress(model, batches[0], batches, **arguments), batches[0]

    @pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "t5", "vit"])
    def test_the_result_reloads_without_padding(self, name, tmp_path):
        result, example = self.compress(name, params=0.8, uniform=True)
        assert 0.75 < result.report.reached["params"] <= 0.8
        assert nc.export_pretrained(result.model, tmp_path).padding == 0
        assert_reloads(result.model, tmp_path, example)

    def test_a_deep_model_is_measured_at_three_layers(self):
        model, batches = causal("llama", num_hidden_layers=7), [torch.randint(50, (16, 20))] * 2
        report = nc.auto_compress(model, batches[0], batches, params=0.95, uniform=True).report
        errors = [row.error for row in report if "mlp" in row.name]
        assert errors[0] == errors[6] == pytest.approx(sum(errors[1::2]) / 3)
        assert len(set(errors[1::2])) == 3

    def test_it_loads_where_this_package_cannot_be_imported(self, tmp_path):
        result, example = self.compress("llama", params=0.3, uniform=True)
        assert result.model.config.num_attention_heads == 2
        nc.export_pretrained(result.model, tmp_path)
        torch.save([example, result.model(**example).logits], tmp_path / "io.pt")
        program = (
            "import sys; sys.modules['nni_compress'] = None; import torch, transformers; "
            "x, y = torch.load('io.pt'); "
            "m = transformers.AutoModelForCausalLM.from_pretrained('.'); "
            "print(torch.allclose(m(**x).logits, y, atol=1e-5))"
        )
        assert run_forked("-c", program, cwd=tmp_path).strip() == "True"

    def test_what_it_cannot_do_is_refused_with_the_reason(self):
        with pytest.raises(nc.ConfigError, match="can't be met.*uniform=True"):
            self.compress("bert", params=0.4, uniform=True)
        with pytest.raises(nc.ConfigError, match="Sequential has none"):
            nc.auto_compress(mlp(), torch.randn(2, 8), [torch.randn(9, 8)], macs=0.5, uniform=True)

    def test_without_it_the_report_says_how_to_reload(self):
        assert "use save and load" in str(self.compress("bert", params=0.55)[0].report)
