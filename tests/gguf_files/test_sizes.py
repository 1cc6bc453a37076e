"""Filling a size with formats, and the text that a model writes to calibrate on."""

import pytest
import torch

import nni_compress as nc
from nni_compress.calibration.data import Calibration
from nni_compress.calibration.own_text import write_windows
from nni_compress.number_formats.ggml import Q4_0, Q5_0, Q6K
from nni_compress.quantizers.divergence import estimate_divergences
from nni_compress.quantizers.targets import find_targets
from nni_compress.runtimes import RUNTIMES
from tests.gguf_files.support import language_model, token_batches, tokenizer_of, with_an_outlier
from tests.support import assert_same, mlp

pytestmark = pytest.mark.filterwarnings("ignore:the quantised model is badly")
BATCHES = token_batches(8)
X = BATCHES[0]


def filled(model, size, **options):
    options = {"runtime": "llama.cpp", "tokenizer": tokenizer_of(), "own_text": 0} | options
    return nc.auto_compress(model, X, BATCHES, bytes=size, **options)


def file_size(result, tmp_path):
    return nc.export_gguf(result.model, tmp_path / "m.gguf", tokenizer=tokenizer_of()).bytes


def divergence(fidelity):
    return fidelity.details["kl_divergence"]


@pytest.mark.parametrize("name", ["llama-3", "gpt2", "qwen2_moe"])
def test_the_file_fills_its_budget_and_more_bytes_are_closer(name, tmp_path):
    model, found = language_model(name, 256), []
    nc.save(model, tmp_path / "dense")
    for share in (0.13, 0.19):
        result, most = filled(model, share), share * (tmp_path / "dense").stat().st_size
        assert 0.98 * most < (size := file_size(result, tmp_path)) <= most
        assert result.report.reached["bytes"] == pytest.approx(share * size / most)
        found.append(divergence(result.report.fidelity))
    assert found[1] < found[0] / 2


def test_a_sensitive_weight_gets_more_bits_and_the_config_list_repeats_it():
    model = language_model(width=256)
    model.model.layers[0].mlp.down_proj.weight.data *= 5
    model.model.layers[1].mlp.down_proj.weight.data /= 5
    result = filled(model, "800 kB")
    strong, weak = (block.mlp.down_proj.weight.bits for block in result.model.model.layers)
    assert strong > weak + 1
    options = {"runtime": "llama.cpp", "config_list": result.config_list, "algorithm": "refit"}
    assert_same(nc.quantize(model, X, BATCHES, **options).model(X).logits, result.model(X).logits)


@pytest.mark.parametrize("name", ["llama-3", "gpt2", "mixtral"])
def test_estimates_are_near_what_rounding_each_weight_alone_does(name):
    # Every token takes all experts, since no gradient shows what choosing others would do.
    model = language_model(name, num_experts_per_tok=4)
    data = Calibration(token_batches(4, 64), dummy_input=X)
    targets = find_targets(model, [], runtime=RUNTIMES["llama.cpp"])
    estimates = estimate_divergences(model, {target: [Q4_0()] for target in targets}, data)
    options, ratios = {"runtime": "llama.cpp", "algorithm": "gptq", "validation": data.batches}, []
    for target in targets:
        entry = {"tensor_fqn": [place.name for place in target.layer.ref.places], "format": "q4_0"}
        report = nc.quantize(model, X, data.batches, config_list=[entry], **options).report
        ratios.append(sum(estimates[target][0]) / divergence(report.fidelity))
    assert 0.6 < torch.tensor(ratios).median() < 1.5
    assert sum(0.3 < ratio < 3 for ratio in ratios) > 0.8 * len(ratios)


def test_without_a_tokenizer_there_is_room_for_one(tmp_path):
    assert file_size(filled(language_model(), "130KB", tokenizer=None), tmp_path) <= 130_000


def test_a_user_may_fix_a_format_or_leave_floats():
    entries = [{"op_names": ["*.v_proj"], "format": "q4_0"}]
    entries.append({"op_names": ["*.k_proj"], "exclude": True})
    attention = filled(language_model(), 0.9, config_list=entries).model.model.layers[0].self_attn
    assert attention.q_proj.weight.format.name == "q8_0"
    assert attention.v_proj.weight.format.name == "q4_0"
    assert attention.k_proj.weight.is_floating_point()


def test_only_what_formats_cannot_reach_is_pruned(tmp_path):
    model = language_model(num_hidden_layers=4, intermediate_size=256)
    with pytest.raises(nc.ConfigError, match=r'smallest file has 0\.2 MB.*methods="all"'):
        filled(model, "160KB")
    assert file_size(result := filled(model, "160KB", methods="all"), tmp_path) <= 160_000
    assert result.report.reached["params"] < 0.8
    assert {row.unit.split(",")[0] for row in filled(model, 0.2, methods="all").report} == {"bytes"}


@pytest.mark.parametrize("goal", [{"latency": 0.5}, {"nonzeros": 0.5}, {"max_drop": 1}])
def test_other_goals_are_refused(goal):
    with pytest.raises(nc.ConfigError, match="doesn't go with runtime='llama.cpp'"):
        nc.auto_compress(language_model(), X, BATCHES, runtime="llama.cpp", **goal)


def test_nothing_that_is_asked_is_ignored():
    with pytest.raises(nc.ConfigError, match="can't reduce params"):
        filled(language_model(), 0.3, params=0.5, methods="quantize")
    entries = [{"op_names": ["*.v_proj"], "format": "q4_0"}]
    with pytest.raises(nc.ConfigError, match="prune first"):
        filled(language_model(), 0.3, methods="all", config_list=entries)


def test_the_users_forward_gets_only_the_users_batches():
    model, batches = language_model(max_position_embeddings=32), [{"tokens": x} for x in BATCHES]
    options = {"tokenizer": tokenizer_of(), "forward": lambda model, batch: model(batch["tokens"])}
    report = nc.quantize(model, X, batches, runtime="llama.cpp", bits=4, **options).report
    assert report.fidelity.source == "held-out calibration batches"


def test_a_head_makes_up_for_its_errors():
    model = language_model("qwen3", 256)
    model.model.norm.weight.data[::32] *= 8
    entries, found = [{"op_names": ["lm_head"], "format": "q4_0"}], []
    model.model.embed_tokens.weight.data[:, 1::2] = model.model.embed_tokens.weight.data[:, ::2]
    for algorithm in ("nearest", "gptq"):
        options = {"runtime": "llama.cpp", "config_list": entries, "algorithm": algorithm}
        found.append(divergence(nc.quantize(model, X, BATCHES, **options).report.fidelity))
    assert found[1] < 0.7 * found[0]


def test_own_text_is_seeded_varied_and_from_the_model():
    model, tokenizer = language_model(), tokenizer_of()
    state = torch.get_rng_state()
    windows = write_windows(model, tokenizer, 8, 96)
    assert_same(torch.get_rng_state(), state)
    assert_same(write_windows(model, tokenizer, 8, 96), windows)
    assert not write_windows(model, tokenizer, 8, 96, seed=1).equal(windows)
    texts = tokenizer.batch_decode(windows)
    assert texts[1].startswith("import os")
    assert texts[2].startswith("<|im_start|>user\n")
    losses = [model(x, labels=x).loss for x in (windows[:, 48:], windows[:, 48:].flip(1))]
    assert losses[0] < losses[1]


def test_a_new_prompt_follows_the_end_of_a_text():
    model, tokenizer = language_model(), tokenizer_of()
    model.generation_config.eos_token_id = list(range(640))
    text = tokenizer.decode(write_windows(model, tokenizer, 1, 64)[0])
    assert text.index("The harbour town") < text.index("import os")


def test_a_saved_model_needs_neither_data_nor_a_tokenizer(tmp_path):
    (model := language_model(max_position_embeddings=32)).save_pretrained(tmp_path)
    tokenizer_of().save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    report = nc.quantize(model, X, runtime="llama.cpp", bits=4, algorithm="refit").report
    assert report.fidelity.source == "held-out text of its own"
    assert nc.quantize(model, X, bits=4).report.algorithm == "nearest"
    with pytest.raises(nc.ConfigError, match="can't write its own"):
        nc.quantize(mlp(), torch.randn(2, 8), tokenizer=tokenizer_of())
    with pytest.raises(nc.ConfigError, match="calibration is missing"):
        nc.auto_compress(language_model(), X, bytes=0.3, runtime="llama.cpp")


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"input_ids": x}, lambda x: (x, x)])
def test_own_text_keeps_narrow_data_from_harming_other_text(form):
    model, found = language_model(max_position_embeddings=64), []
    narrow, other = [form(batch % 6 + 10) for batch in BATCHES], token_batches(2, 64)
    for own_text in (0, None):
        options = {"tokenizer": tokenizer_of(), "own_text": own_text, "algorithm": "refit"}
        result = nc.quantize(
            model, X, narrow, runtime="llama.cpp", bits=4, validation=other, **options
        )
        found.append(divergence(result.report.fidelity))
    assert found[1] < found[0]


def test_an_outlier_in_the_inputs_counts_against_long_blocks():
    def ratio(model):
        entries, runtime = [{"op_names": ["lm_head"]}], RUNTIMES["llama.cpp"]
        choices = {find_targets(model, entries, [Q4_0], None, runtime)[0]: [Q6K(), Q5_0()]}
        data = Calibration(BATCHES, dummy_input=X)
        ((six, five),) = estimate_divergences(model, choices, data).values()
        return sum(six) / sum(five)

    assert ratio(language_model("llama", 256)) < 0.5
    assert ratio(with_an_outlier()) > 2


def test_the_fidelity_shows_an_outlier_and_its_layer_gets_short_blocks():
    model, exclusion = with_an_outlier(), {"op_names": ["*.k_proj"], "exclude": True}
    options = {"runtime": "llama.cpp", "bits": 5, "validation": token_batches(2)}
    batches = token_batches(4, 128)
    chosen = nc.quantize(model, X, batches, config_list=[exclusion], **options)
    formats = {row.name: row.format for row in chosen.report}
    assert (formats["model.embed_tokens"], formats["lm_head"]) == ("q6_k", "q8_0")
    assert {format for name, format in formats.items() if ".mlp." in name} == {"q5_k"}
    assert "outliers in their inputs: 'lm_head'" in str(chosen.report)
    assert chosen.model.model.layers[0].self_attn.k_proj.weight.is_floating_point()

    entries = [{"op_types": ["default"]}, exclusion, {"op_names": ["lm_head"], "format": "q6_k"}]
    named = nc.quantize(model, X, batches, config_list=entries, **options)
    assert named.model.lm_head.weight.format.name == "q6_k"
    assert divergence(named.report.fidelity) > 2 * divergence(chosen.report.fidelity)
