"""Well-known models at half their channels. `benchmarks/architectures.py` has the full set."""

import pytest
import torch

import nni_compress as nc
from tests import zoo
from tests.surgery.support import EVERYTHING, assert_computes_the_same

# The most of the parameters that may be left. The largest models are left to the benchmark.
VISION = {
    "resnet18": 0.27,
    "mobilenet_v3_small": 0.36,
    "googlenet": 0.32,
    "squeezenet1_1": 0.36,
    "shufflenet_v2_x1_0": 0.6,
    "regnet_y_400mf": 0.29,
    "convnext_tiny": 0.55,
    "lraspp_mobilenet_v3_large": 0.27,
    "unet": 0.26,
    "lstm": 0.6,
}
LANGUAGE = ["gpt2", "llama", "t5", "whisper"]


def halved(model, types=EVERYTHING, names=None):
    zoo.enliven(model, zoo.inputs_for(model, batch=8))
    entry, inputs = {"op_types": types, "sparsity": 0.5}, zoo.inputs_for(model)
    entry |= {"op_partial_names": names} if names else {}
    nc.L1FilterPruner(model, [entry], dummy_input=inputs).compress()
    nc.recover(model, [zoo.inputs_for(model, batch=8)])  # or the cut lets the signal die out
    result = nc.shrink(model, inputs)
    assert_computes_the_same(result.model, model, zoo.inputs_for(model, 3, length=9), 2e-5)
    return result


@pytest.mark.parametrize("name", [*VISION, *zoo.TRANSFORMERS])
def test_shrinks_reloads_and_trains(name, tmp_path):
    model = zoo.build(name).requires_grad_(name != "resnet18")
    result = halved(model)
    if name in VISION:
        assert zoo.parameters(result.model) <= VISION[name] * zoo.parameters(model)
    else:
        cut = [
            group for group in result.report if group.unit == "heads" or group.before in (128, 256)
        ]
        assert {(group.unit, group.after / group.before) for group in cut} == {
            ("heads", 0.5),
            ("filters", 0.5),
        }
        why = "the model's output" if name == "t5" else "Norm"  # T5 returns its encoder's stream
        assert why in max(result.report, key=lambda group: len(group.layers)).note

    nc.save(result.model, tmp_path / "model.safetensors")
    loaded = nc.load(zoo.build(name), tmp_path / "model.safetensors")
    assert_computes_the_same(loaded, result.model, zoo.inputs_for(model), tolerance=0)
    zoo.run(loaded.train(), zoo.inputs_for(model)).square().mean().backward()
    assert next(p for p in loaded.parameters() if p.grad is not None).grad.isfinite().all()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", LANGUAGE)
def test_language_models_generate_with_their_cache(name, attention):
    model = zoo.build(name)
    model.set_attn_implementation(attention)
    small = halved(model).model
    assert zoo.parameters(small) < 0.72 * zoo.parameters(model)
    prompt = zoo.inputs_for(model)
    prompt.pop("decoder_input_ids", None)
    settings = {"max_new_tokens": 5, "do_sample": False, "use_cache": True}
    assert torch.equal(small.generate(**prompt, **settings), model.generate(**prompt, **settings))


@pytest.mark.parametrize(
    ("name", "layers", "key", "value"),
    [
        ("llama", None, "num_key_value_heads", 1),
        ("t5", None, "num_heads", 2),
        ("bert", ["intermediate"], "intermediate_size", 64),
        ("gpt2", ["mlp"], "n_inner", 128),
    ],
)
def test_from_pretrained_reads_what_the_config_can_express(name, layers, key, value, tmp_path):
    model = zoo.build(name)
    small = halved(model, names=layers).model
    assert getattr(small.config, key) == value != getattr(model.config, key)
    small.save_pretrained(tmp_path)
    assert_computes_the_same(type(model).from_pretrained(tmp_path), small, zoo.inputs_for(model))
    nc.save(small, tmp_path / "small.safetensors")
    assert getattr(nc.load(zoo.build(name), tmp_path / "small.safetensors").config, key) == value


def test_otherwise_the_report_points_to_save_and_load():
    result = halved(zoo.build("bert"))
    attention = result.model.bert.encoder.layer[0].attention.self
    assert (attention.num_attention_heads, attention.all_head_size) == (2, 32)
    assert "use save and load" in str(result.report)
