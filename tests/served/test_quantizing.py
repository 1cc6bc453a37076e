"""`runtime="vllm"` and its folders, as far as they can be checked without vLLM."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import nni_compress as nc
from nni_compress import cli
from nni_compress.formats import pretrained
from nni_compress.formats.compressed import layout
from nni_compress.quantized.swapping import places_of_weights
from nni_compress.quantizers import recipe
from tests.gguf_files.support import language_model, token_batches, tokenizer_of
from tests.served.support import SCHEMES, error, groups_in, served, with_outliers
from tests.support import assert_same, snapshot

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")

BATCHES = token_batches()
IDS = BATCHES[0]


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_transformers_gets_the_very_weights_that_were_measured(scheme, dtype, tmp_path):
    small = served(with_outliers("llama-3").to(dtype), **SCHEMES[scheme]).model
    assert nc.export_pretrained(small, tmp_path).runtimes == ("transformers", "vllm")
    (group,) = groups_in(tmp_path)
    assert scheme == "int4" or group["input_activations"]["symmetric"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    stock(IDS)
    weights = places_of_weights(small)
    assert len(weights) == 14
    for weight, (place,) in weights.items():
        assert (weight.scales > 0).all()
        assert stock.get_parameter(place.name).equal(weight.dequantized())


@pytest.mark.parametrize("name", ["llama", "phi3", "gemma3_text", "gpt_neox"])
@torch.no_grad()
def test_folded_smoothing_changes_nothing_but_the_cost(name, monkeypatch):
    dense = with_outliers(name)
    before, options = snapshot(dense), {"activations": "dynamic", "algorithm": "nearest"}
    folded = served(dense, **options)
    assert_same(snapshot(dense), before)
    assert all(weight.factors is None for weight in places_of_weights(folded.model))
    smoothed = {row.name.rpartition(".")[2] for row in folded.report if "outliers" in row.note}
    assert len(smoothed) >= 2
    assert ("down_proj" in smoothed) == (name != "gpt_neox")  # a GELU doesn't commute with it

    monkeypatch.setattr("nni_compress.quantizers.smoothing.Fold.apply", lambda *_: None)
    logits, exact = folded.model(IDS).logits, dense(IDS).logits
    assert error(logits, served(dense, **options).model(IDS).logits) < 2e-3
    monkeypatch.setattr(recipe, "find_folds", lambda *_: [])
    assert error(logits, exact) < 0.8 * error(served(dense, **options).model(IDS).logits, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_embedding_is_written_in_16_bits_if_that_loses_nothing(dtype, tmp_path):
    small = served(language_model("llama-3").to(dtype).float(), bits=4).model
    nc.export_pretrained(small, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == dtype
    assert "lm_head.weight" not in stored
    assert 0 <= pretrained.folder_size(small, None) - size_of(tmp_path) < 16_000


def test_fused_layers_keep_floats_together():
    dense = with_outliers("llama")
    dense.model.layers[0].input_layernorm.weight.data[5] = 300
    dense.model.layers[0].self_attn.k_proj.weight.data[:, 5] = 0
    rows = nc.quantize(dense, IDS, runtime="vllm").report
    rounds = {row.name: row.activations for row in rows if row.name.startswith("model.layers.0.")}
    assert {rounds[f"model.layers.0.self_attn.{each}_proj"] for each in "qkv"} == {None}
    assert any(row.activations for row in rows)


@pytest.mark.parametrize(
    ("name", "scheme", "obstacle"),
    [
        ("qwen3_moe", "int4", None),
        ("mixtral", "fp8", None),
        ("mixtral", "int8", "int8 experts"),
        ("granitemoe", "int4", "only as floats"),
    ],
)
def test_experts_are_quantised_and_the_report_says_who_loads_them(name, scheme, obstacle, tmp_path):
    small = served(with_outliers(name), **SCHEMES[scheme]).model
    report = nc.export_pretrained(small, tmp_path)
    assert report.was_run
    assert report.runtimes == (("vllm",) if obstacle else ("transformers", "vllm"))
    assert obstacle is None or obstacle in str(report)
    stored = load_file(tmp_path / "model.safetensors")
    experts = [t for key, t in stored.items() if "experts" in key and key.endswith(("t", "packed"))]
    assert len(experts) == 2 * 4 * 3
    assert {each.dtype for each in experts} <= {torch.int32, torch.int8, torch.float8_e4m3fn}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_deep_mixture_is_not_refused_for_a_token_that_takes_another_expert(scheme, tmp_path):
    model = language_model("qwen3_moe", 128, num_hidden_layers=8, num_experts=16)
    small = nc.quantize(model, IDS, runtime="vllm", **SCHEMES[scheme]).model
    assert nc.export_pretrained(small, tmp_path).was_run


@pytest.mark.parametrize("memory", [1000, 1 << 40])
def test_wrong_experts_are_caught_though_transformers_cannot_load_them(
    tmp_path, monkeypatch, memory
):
    small, split = served(with_outliers("granitemoe"), bits=4).model, layout.experts.split
    monkeypatch.setattr(pretrained, "_free_memory", lambda: memory)
    monkeypatch.setattr(layout.experts, "split", lambda t, n, names: split(t, n, names[::-1]))
    with pytest.raises(nc.ConfigError, match="gate_up_proj' wouldn't come back"):
        nc.export_pretrained(small, tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize("runtime", ["torch", "vllm"])
def test_float_experts_beside_quantised_layers(runtime, tmp_path):
    config_list = [{"op_names": ["*.self_attn.*_proj"]}]
    options = {"bits": 4, "config_list": config_list, "runtime": runtime}
    small = nc.quantize(language_model("mixtral"), IDS, **options).model
    report = nc.export_pretrained(small, tmp_path)
    assert report.runtimes == ("vllm" if runtime == "vllm" else "transformers",)


@pytest.mark.parametrize("name", ["llama-3", "qwen3_moe"])
def test_a_size_is_filled_with_fused_layers_alike(name, tmp_path):
    dense, tokenizer = with_outliers(name), tokenizer_of()
    for bits in (4, 8):
        small = served(dense, bits=bits, algorithm="nearest").model
        nc.export_pretrained(small, tmp_path / str(bits), tokenizer=tokenizer)
    size = (size_of(tmp_path / "4") + size_of(tmp_path / "8")) // 2
    options = {"runtime": "vllm", "tokenizer": tokenizer, "own_text": 0}
    result = nc.auto_compress(dense, IDS, BATCHES, bytes=f"{size}B", **options)
    assert {entry["format"] for entry in result.config_list} == {"int4", "int8"}
    report = nc.export_pretrained(result.model, tmp_path / "mixed", tokenizer=tokenizer)
    assert "vllm" in report.runtimes
    assert 0.94 * size < size_of(tmp_path / "mixed") <= size
    with pytest.raises(nc.ConfigError, match="embedding and the head stay floats"):
        nc.auto_compress(dense, IDS, BATCHES, bytes=0.05, **options)


def test_uneven_widths_are_padded_before_they_are_rounded(tmp_path):
    model = language_model("llama-3")
    config_list = [{"op_names": ["*.0.mlp.up_proj", "*.0.mlp.gate_proj"], "sparsity": 0.3}]
    nc.L1FilterPruner(model, config_list, dummy_input=IDS).compress()
    result = served(nc.shrink(model, IDS).model, bits=4)
    report = nc.export_pretrained(result.model, tmp_path)
    assert (len(result.report), report.notes, report.padding) == (14, (), 0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_saved_model_keeps_its_runtime(scheme, tmp_path):
    small = served(with_outliers("granitemoe"), **SCHEMES[scheme]).model
    nc.save(small, tmp_path / "file")
    loaded = nc.load(language_model("granitemoe", 128), tmp_path / "file")
    assert loaded(IDS).logits.equal(small(IDS).logits)
    assert nc.export_pretrained(loaded, tmp_path / "folder").runtimes == ("vllm",)


def test_block_by_block_folds_its_smoothing_too(tmp_path):
    dense = with_outliers("llama")
    whole, by_block = (
        served(dense, activations="dynamic", folder=folder).model for folder in (None, tmp_path)
    )
    exact = dense(IDS).logits.detach()
    assert error(by_block(IDS).logits, exact) < 1.2 * error(whole(IDS).logits, exact)
    assert not nc.export_pretrained(by_block, tmp_path / "folder").notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "static"}, "each token is rounded in its own range"),
        ({"bits": 4, "activations": "dynamic"}, "groups of weights take float inputs"),
        ({"bits": 4, "group_size": 16}, "can't run int4 in groups of 16"),
        ({"group_size": 64}, "can't run int8 in groups of 64"),
        ({"format": "q4_0"}, "only 'int4', 'int8', 'fp8'"),
        ({"config_list": [{"op_names": ["*.k_proj"], "exclude": True}]}, "fuses .*q_proj"),
        (
            {
                "config_list": [
                    {"op_types": ["Linear"]},
                    {"op_names": ["*.up_proj"], "quant_bits": 4},
                ]
            },
            "fuses .*gate_proj",
        ),
    ],
)
def test_what_vllm_cannot_run_is_refused(options, message):
    with pytest.raises(nc.ConfigError, match=message):
        served(language_model("llama", 128), **options)


def test_other_models_are_refused():
    with pytest.raises(nc.ConfigError, match="causal language models"):
        nc.quantize(nn.Linear(64, 64), torch.randn(2, 64), runtime="vllm")
    with pytest.raises(nc.ConfigError, match="Conv1D"):
        served(language_model("gpt2"))
    config = transformers.FalconConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=1)
    with pytest.raises(nc.ConfigError, match="Falcon"):
        served(transformers.FalconForCausalLM(config))


@pytest.mark.parametrize("budget", [["--format", "fp8"], []])
def test_one_command(tmp_path, capsys, budget):
    for part in (language_model("qwen3"), tokenizer_of()):
        part.save_pretrained(tmp_path / "dense")
    (tmp_path / "text.txt").write_text("A line of text, and then one more.\n" * 3000)
    command = ["compress", str(tmp_path / "dense"), "-o", str(tmp_path / "out"), "--for", "vllm"]
    assert cli.main([*command, *budget, "--data", str(tmp_path / "text.txt")]) == 0
    assert f"vllm serve {tmp_path / 'out'}" in capsys.readouterr().out
    bits = {group["weights"]["num_bits"] for group in groups_in(tmp_path / "out")}
    assert bits == {8 if budget else 4}
