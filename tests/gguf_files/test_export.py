"""What is written and what is refused. `test_stock.py` checks that llama.cpp agrees."""

import gguf
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers

import nni_compress as nc
from nni_compress.formats.gguf.tensors import FileTensor
from nni_compress.surgery.edits import DropModule, Surgery
from tests.gguf_files.support import (
    KINDS,
    MODELS,
    TEMPLATE,
    TEXTS,
    language_model,
    token_batches,
    tokenizer_of,
)
from tests.support import assert_same, mlp, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:The context is|the quantised model is badly")
X = token_batches()[0]


@pytest.fixture
def written(tmp_path):
    """Exports a model, and returns the file's metadata and its tensors."""

    def write(model, tokenizer=None):
        report = nc.export_gguf(model, tmp_path / "m.gguf", tokenizer=tokenizer or tokenizer_of())
        assert report.bytes == (tmp_path / "m.gguf").stat().st_size
        reader = gguf.GGUFReader(tmp_path / "m.gguf")
        fields = {key: field.contents() for key, field in reader.fields.items()}
        return fields, {tensor.name: tensor for tensor in reader.tensors}

    return write


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize("name", MODELS)
def test_every_matrix_is_quantised_under_a_name_that_its_architecture_has(name, written):
    model = language_model(name)
    before = snapshot(model)
    fields, tensors = written(nc.quantize(model, X, runtime="llama.cpp", bits=4).model)
    assert_same(snapshot(model), before)
    own = fields["general.architecture"]
    (architecture,) = (key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == own)
    known = {gguf.TENSOR_NAMES[each] for each in gguf.MODEL_TENSORS[architecture]}
    for key, tensor in tensors.items():
        block = key.split(".")[1]
        assert key.rpartition(".")[0].replace(f".{block}.", ".{bid}.") in known
        is_float = len(tensor.shape) == 1 or "gate_inp" in key
        is_table = key.startswith(("token_embd", "position_embd", "output."))
        four_bits = "IQ4_NL" if tensor.shape[0] % 256 else "Q4_K"
        assert tensor.tensor_type.name == ("F32" if is_float else "Q8_0" if is_table else four_bits)


@pytest.mark.parametrize(
    ("bits", "format", "table"),
    [(8, "Q8_0", "Q8_0"), (6, "Q6_K", "Q6_K"), (5, "Q5_K", "Q6_K"), (3, "Q3_K", "Q5_K")],
)
def test_bits_choose_the_best_format_that_fits(bits, format, table, written):
    result = nc.quantize(
        language_model(width=256, intermediate_size=96), X, runtime="llama.cpp", bits=bits
    )
    _, tensors = written(result.model)
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == format
    assert tensors["token_embd.weight"].tensor_type.name == table
    narrow = {8: "Q8_0", 6: "Q8_0", 5: "Q5_0", 3: "IQ4_NL"}[bits]
    assert tensors["blk.0.ffn_down.weight"].tensor_type.name == narrow
    assert ("multiple of 256" in str(result.report)) == (bits < 8)
    assert "output.weight" not in tensors


def test_the_file_has_the_models_own_values(written):
    small = nc.quantize(language_model("mixtral"), X, [X], runtime="llama.cpp", bits=4).model
    _, tensors = written(small)
    block = nc.dequantize(small).model.layers[1]
    gate, up = block.mlp.experts.gate_up_proj.detach().chunk(2, 1)
    assert_same(values(tensors["blk.1.ffn_gate_exps.weight"]), gate)
    assert_same(values(tensors["blk.1.ffn_up_exps.weight"]), up)
    # In each head of 16 rows, those that are turned together become neighbours.
    assert_same(
        values(tensors["blk.1.attn_k.weight"])[16:19], block.self_attn.k_proj.weight[[16, 24, 17]]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokenizer_is_recognised(kind, written):
    fields, _ = written(language_model(), tokenizer := tokenizer_of(kind))
    is_bytes = kind not in ("llama", "gemma")
    assert fields.get("tokenizer.ggml.pre") == (kind if is_bytes else None)
    assert fields.get("tokenizer.ggml.add_space_prefix", False) == (kind == "llama")
    assert fields["tokenizer.ggml.add_bos_token"] != is_bytes
    assert fields["tokenizer.ggml.tokens"][300] == tokenizer.convert_ids_to_tokens(300)
    assert len(fields["tokenizer.ggml.tokens"]) == 640


def test_the_template_and_all_stop_tokens_are_written(written):
    model = language_model()
    model.generation_config.eos_token_id = [2, 4, 3]
    fields, _ = written(model)
    assert fields["tokenizer.chat_template"] == TEMPLATE
    assert [fields[f"tokenizer.ggml.{k}_token_id"] for k in ("eos", "eot", "eom")] == [4, 2, 3]


def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path, written):
    with pytest.warns(UserWarning, match="The context is 200 tokens"):
        assert written(language_model("mistral"))[0]["llama.context_length"] == 200


@pytest.mark.parametrize("name", ["llama-3", "qwen2", "phi3", "gpt2", "granitemoe"])
@torch.no_grad()
def test_uneven_widths_are_padded_before_rounding_and_can_be_saved(name, tmp_path, written):
    pruned = nc.auto_compress(language_model(name), X, token_batches(), macs=0.7).model
    small = nc.quantize(pruned, X, runtime="llama.cpp").model
    actual, expected = small(X).logits, pruned(X).logits
    # A few tokens go to other experts.
    assert ((actual - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.03
    matrices = [t for key, t in written(small)[1].items() if "_down" in key and "weight" in key]
    assert {tensor.tensor_type.name for tensor in matrices} == {"Q8_0"}
    nc.save(small, tmp_path / "small")
    assert_same(nc.load(language_model(name), tmp_path / "small")(X).logits, small(X).logits)


@pytest.mark.parametrize("name", ["llama-3", "granitemoe"])
def test_a_model_on_disk_gives_the_same_files(name, tmp_path):
    (model := language_model(name)).save_pretrained(tmp_path / "dense")
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "spill"}
    loaded = [type(model).from_pretrained(tmp_path / "dense", **own) for own in ({}, options)]
    files = []
    for index, each in enumerate(loaded):
        budget = {"bytes": "220KB", "runtime": "llama.cpp", "folder": tmp_path / f"blocks{index}"}
        small = nc.auto_compress(each, X, token_batches(), **budget).model
        for which in (each, small):
            nc.export_gguf(which, tmp_path / "m.gguf", tokenizer=tokenizer_of())
            files.append((tmp_path / "m.gguf").read_bytes())
    assert files[:2] == files[2:]


def with_weight_in_a_buffer():
    layer = (model := language_model()).model.layers[0].mlp.up_proj
    weight = layer.weight.detach()
    del layer.weight
    layer.register_buffer("weight", weight)
    return model


def with_value_head():
    (model := language_model()).value_head = torch.nn.Linear(64, 1)
    return model


def test_a_head_that_differs_is_written_from_disk_whatever_the_config_says(tmp_path, written):
    (model := language_model("llama")).config.tie_word_embeddings = True
    model.save_pretrained(tmp_path / "dense")
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "spill"}
    _, tensors = written(type(model).from_pretrained(tmp_path / "dense", **options))
    assert_same(values(tensors["output.weight"]), model.lm_head.weight.detach())


def without_a_block(name, **changes):
    return Surgery([DropModule("model.layers.0")]).apply(language_model(name, **changes))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (mlp, "Sequential can't be written as GGUF"),
        (lambda: language_model().model, "with its head"),
        (with_weight_in_a_buffer, "lacks 'model.layers.0.mlp.up_proj.weight'"),
        (with_value_head, "no place for 'value_head"),
        (lambda: language_model("qwen2", head_dim=32), "as wide as the model"),
        (lambda: language_model(hidden_act="relu"), "its hidden_act is 'relu'"),
        (lambda: language_model("qwen3_moe", norm_topk_prob=False), "norm_topk_prob"),
        (lambda: language_model("gpt2", scale_attn_by_inverse_layer_idx=True), "inverse_layer"),
        (lambda: without_a_block("gemma3_text"), "regular intervals"),
        (lambda: without_a_block("smollm3"), "every fourth"),
        (lambda: language_model("qwen2", **MODELS["llama-3"]), "rotary scaling is 'llama3'"),
        (lambda: language_model(vocab_size=100), "the tokenizer has 630 tokens"),
        (lambda: language_model(vocab_size=2000), "pass the model's own"),
    ],
)
def test_a_model_that_llama_cpp_would_get_wrong_is_refused_first(build, message, tmp_path):
    model, options = build(), {"runtime": "llama.cpp", "tokenizer": tokenizer_of()}
    never = (1 / 0 for _ in range(1))
    with pytest.raises(nc.ConfigError, match=message):
        nc.quantize(model, X, never, **options)
    with pytest.raises(nc.ConfigError, match=message):
        nc.auto_compress(model, X, never, bytes=0.3, **options)
    with pytest.raises(nc.ConfigError, match=message):
        nc.export_gguf(model, tmp_path / "m.gguf", tokenizer=tokenizer_of())
    assert not list(tmp_path.iterdir())


def test_other_tokenizers_are_refused(tmp_path):
    lowering = Tokenizer.from_str(tokenizer_of().backend_tokenizer.to_str())
    lowering.normalizer = normalizers.Lowercase()
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    for backend, message in [(lowering, "'Lowercase'"), (words, "a WordPiece")]:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        with pytest.raises(nc.ConfigError, match=f"no tokenizer like.*{message}"):
            nc.export_gguf(language_model(), tmp_path / "m.gguf", tokenizer=tokenizer)
    trimmed = nc.trim_vocabulary(language_model(), tokenizer_of(), TEXTS[:1])
    with pytest.raises(nc.ConfigError, match="the one from trim_vocabulary"):
        nc.export_gguf(trimmed.model, tmp_path / "m.gguf", tokenizer=tokenizer_of())


def test_what_llama_cpp_cannot_run_is_refused(written):
    model = language_model()
    with pytest.raises(nc.ConfigError, match='in int8; quantise .* runtime="llama.cpp"'):
        written(nc.quantize(model, X).model)
    for options, message in [
        ({"format": "int4"}, "llama.cpp can't run 'int4'"),
        ({"activations": "dynamic"}, "rounds activations by itself"),
        ({"bits": 4, "group_size": 64}, "has groups of 32"),
        ({"bits": 3, "runtime": "torch"}, "must be 8 or 4 for torch"),
    ]:
        with pytest.raises(nc.ConfigError, match=message):
            nc.quantize(model, X, **{"runtime": "llama.cpp"} | options)


def test_a_file_that_reads_back_otherwise_replaces_nothing(tmp_path, written, monkeypatch):
    (tmp_path / "m.gguf").write_text("earlier")
    packed = FileTensor.packed
    monkeypatch.setattr(FileTensor, "packed", lambda self: packed(self).flip(0))
    with pytest.raises(RuntimeError, match="didn't come back"):
        written(language_model())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
