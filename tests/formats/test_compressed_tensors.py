import json
import warnings

import pytest
import torch
from safetensors.torch import load_file

import nni_compress as nc
from nni_compress.formats import pretrained
from tests import zoo
from tests.forking import run_forked
from tests.search.test_depth import build, steps_of_generation

helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
pytestmark = pytest.mark.filterwarnings("ignore:.*badly damaged")


def llama(**changes):
    model = zoo.from_transformers("LlamaForCausalLM", zoo.SMALL | {"hidden_size": 128} | changes)
    return model.eval(), [zoo.inputs_for(model, 4, 16) for _ in range(3)]


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_folder_holds_our_integers(tmp_path, bits, is_tied):
    model, batches = llama(tie_word_embeddings=is_tied, intermediate_size=100)
    small = nc.quantize(model, batches[0], batches, bits=bits, activations=None).model
    assert nc.export_pretrained(small, tmp_path).was_run
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.down_proj"
    integers = helpers.unpack_from_int32(stored[f"{name}.weight_packed"], bits, (128, 100))
    scales = stored[f"{name}.weight_scale"].float()
    weight = integers * scales.repeat_interleave(100 // scales.shape[1], 1)
    assert weight.equal(small.get_submodule(name).weight.dequantized())
    # vLLM reads the embedding and the head only as floats.
    assert stored["model.embed_tokens.weight"].equal(small.model.embed_tokens.weight.dequantized())
    assert small.lm_head.weight.bits == 8
    assert ("lm_head.weight" in stored) != is_tied
    assert not hasattr(small.config, "quantization_config")


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_smallest_folder_has_integers_that_vllm_cannot_read(tmp_path, is_tied):
    model, batches = llama(tie_word_embeddings=is_tied)
    small = nc.quantize(model, batches[0], bits=4).model
    assert nc.export_pretrained(small, tmp_path, smallest=True).runtimes == ("transformers",)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.embed_tokens.weight"].dtype == torch.int8
    assert "lm_head.weight" not in stored
    assert ("lm_head.weight_packed" in stored) != is_tied


def test_shards_load_in_a_process_without_this_package(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_SHARD_SIZE", "50KB")
    model, batches = llama(tie_word_embeddings=True)
    small = nc.quantize(model, batches[0], batches, bits=4).model
    nc.export_pretrained(small, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    torch.save(small(torch.arange(9)[None]).logits, tmp_path / "expected.pt")
    program = f"""
import sys; sys.modules["nni_compress"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
logits = model(torch.arange(9)[None]).logits
torch.testing.assert_close(logits, torch.load({str(tmp_path / "expected.pt")!r}), atol=1e-5, rtol=0)
"""
    run_forked("-c", program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounded_activations_are_written_and_outliers_are_explained(tmp_path, dtype):
    model, batches = llama()
    model.model.layers[0].input_layernorm.weight.data[:2] = 60
    model.model.layers[0].self_attn.q_proj.weight.data[:, :2] /= 60
    small = nc.quantize(model.to(dtype), batches[0], batches, activations="dynamic").model
    with pytest.warns(UserWarning, match="rounded again"):
        nc.export_pretrained(small, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    rounded = [g["targets"] for g in config["config_groups"].values() if g["input_activations"]]
    assert "model.layers.1.self_attn.q_proj" in rounded[0]
    assert not {f"model.layers.0.self_attn.{each}_proj" for each in "qkv"} & set(rounded[0])


@pytest.mark.parametrize("name", zoo.TRANSFORMERS)
def test_other_families_load_with_the_same_outputs(tmp_path, name):
    model = zoo.build(name).eval()
    inputs = zoo.inputs_for(model)
    small = nc.quantize(model, inputs, bits=4, group_size=32, activations=None).model
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nc.export_pretrained(small, tmp_path)
    has_floats = any("written as floats" in str(each.message) for each in caught)
    assert has_floats == (name in ("gpt2", "vit", "whisper"))  # Conv1D, and convolutions
    loaded = type(model).from_pretrained(tmp_path)
    assert zoo.relative_error(zoo.run(loaded, inputs), zoo.run(small, inputs)) < 1e-4


def test_uneven_widths_are_padded_as_floats(tmp_path):
    model, batches = llama()
    config_list = [{"op_names": ["*.0.mlp.up_proj", "*.0.mlp.gate_proj"], "sparsity": 0.5}]
    nc.L1FilterPruner(model, config_list, dummy_input=batches[0]).compress()
    small = nc.quantize(nc.shrink(model, batches[0]).model, batches[0], activations=None).model
    with pytest.warns(UserWarning, match="zeros were added|written as floats"):
        nc.export_pretrained(small, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.mlp.up_proj.weight"].shape == (128, 128)
    assert "model.layers.1.mlp.up_proj.weight_packed" in stored


def test_a_model_too_large_to_expand_is_checked_by_its_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_free_memory", lambda: 1000)
    model, batches = llama()
    with pytest.warns(UserWarning, match="wasn't run"):
        assert not nc.export_pretrained(
            nc.quantize(model, batches[0], bits=4).model, tmp_path
        ).was_run


@pytest.mark.filterwarnings("ignore:Each weight takes a byte")
def test_an_encoder_decoder_generates_after_the_call_that_the_report_asks_for(tmp_path):
    model = build("t5")
    small = nc.quantize(model, inputs := zoo.inputs_for(model), bits=4).model
    with pytest.warns(UserWarning, match="once before generate"):
        nc.export_pretrained(small, tmp_path / "folder")
    stock = type(model).from_pretrained(tmp_path / "folder")
    stock(**inputs)
    theirs, ours = (steps_of_generation(each, inputs) for each in (stock, small))
    assert zoo.relative_error(theirs, ours) < 1e-3
