import copy
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import nni_compress as nc
from tests import zoo

GENERAL = ["the quick brown fox jumps over the lazy dog", "user and assistant talk zebras"] * 9
CORPUS = ["the lazy dog", "the dog jumps"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"


def tokenizer_of(kind):
    """Its special tokens come last, so that their ids must change."""
    backend = Tokenizer(
        {"bpe": models.BPE, "unigram": models.Unigram}.get(kind, models.WordPiece)()
    )
    if kind == "bpe":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    elif kind == "unigram":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(special_tokens=["[UNK]"], unk_token="[UNK]")
    else:
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.WordPieceTrainer(special_tokens=["[UNK]"])
    trainer.show_progress = False
    backend.train_from_iterator(GENERAL, trainer)
    backend.add_special_tokens(["<s>", "</s>", "<pad>"])
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **names
    )


def model_for(tokenizer, name="LlamaForCausalLM", base=zoo.SMALL):
    ids = {f"{k}_token_id": getattr(tokenizer, f"{k}_token_id") for k in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    return zoo.from_transformers(name, base | ids | {"vocab_size": len(tokenizer) + 5}).eval()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("bpe", "LlamaForCausalLM"),
        ("bpe", "GPT2LMHeadModel"),
        ("wordpiece", "BertForMaskedLM"),
        ("unigram", "BartForConditionalGeneration"),
    ],
)
@torch.no_grad()
def test_the_corpus_keeps_its_tokens_and_its_logits_in_every_format(tmp_path, kind, name):
    tokenizer = tokenizer_of(kind)
    base = zoo.SEQ2SEQ if "Bart" in name else zoo.SMALL
    model = model_for(tokenizer, name, base)
    vocabulary, config = tokenizer.get_vocab(), model.config.to_dict()
    result = nc.trim_vocabulary(model, tokenizer, iter(CORPUS))
    assert (tokenizer.get_vocab(), model.config.to_dict()) == (vocabulary, config)
    assert result.report.tokens_after == len(result.tokenizer) < len(tokenizer)

    nc.save(result.model, tmp_path / "file")
    nc.export_pretrained(result.model, tmp_path, tokenizer=result.tokenizer)
    trimmed = transformers.AutoTokenizer.from_pretrained(tmp_path)
    old, new = (each(CORPUS, padding=True, return_tensors="pt") for each in (tokenizer, trimmed))
    assert old.tokens(1) == new.tokens(1)
    kept = [vocabulary[token] for token in trimmed.convert_ids_to_tokens(range(len(trimmed)))]
    for each in (
        result.model,
        type(model).from_pretrained(tmp_path),
        nc.load(model_for(tokenizer, name, base), tmp_path / "file"),
        nc.load(type(model)(copy.deepcopy(result.model.config)).eval(), tmp_path / "file"),
    ):
        torch.testing.assert_close(each(**new).logits, model(**old).logits[..., kept])
        assert each.config.eos_token_id == trimmed.eos_token_id != tokenizer.eos_token_id
        assert (
            not each.can_generate() or each.generation_config.eos_token_id == trimmed.eos_token_id
        )
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
    before, after = (
        t.tokenize(t.apply_chat_template(chat, tokenize=False)) for t in (tokenizer, trimmed)
    )
    assert before == after
    assert "[UNK]" not in trimmed.tokenize("quick zebras")


@pytest.fixture(scope="module")
def trimmed_twice():
    tokenizer = tokenizer_of("bpe")
    first = nc.trim_vocabulary(model_for(tokenizer), tokenizer, CORPUS)
    return tokenizer, nc.trim_vocabulary(first.model, first.tokenizer, ["the"])


@settings(max_examples=30)
@given(st.text())
def test_any_text_still_encodes(trimmed_twice, text):
    backend = trimmed_twice[1].tokenizer.backend_tokenizer
    assert backend.decode(backend.encode(text).ids) == text


def test_a_model_that_was_trimmed_twice_and_quantised_loads_into_the_dense_one(
    tmp_path, trimmed_twice
):
    tokenizer, result = trimmed_twice
    ids = result.tokenizer("the fox", return_tensors="pt")["input_ids"]
    nc.save(small := nc.quantize(result.model, ids).model, tmp_path / "file")
    loaded = nc.load(model_for(tokenizer), tmp_path / "file")
    assert loaded(ids).logits.equal(small(ids).logits)
    assert (
        json.loads(loaded.config.to_json_string())["pad_token_id"] == result.tokenizer.pad_token_id
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"corpus": "corpus.txt"}, "iterable of texts"),
        ({"corpus": [""]}, "no text"),
        ({"corpus": [b"the"]}, "only texts"),
        ({"tokenizer": "gpt2"}, "must be one that is backed"),
        ({"model": torch.nn.Embedding(4, 4)}, "no model of transformers"),
        ({"model": zoo.build("llama")}, "model's own tokenizer"),
    ],
)
def test_bad_arguments_are_named(changes, cause):
    tokenizer = tokenizer_of("bpe")
    with pytest.raises(nc.ConfigError, match=cause):
        nc.trim_vocabulary(
            **{"model": model_for(tokenizer), "tokenizer": tokenizer, "corpus": CORPUS} | changes
        )


def generated(model, tokenizer, **options):
    prompt = tokenizer("the lazy", return_tensors="pt")
    return tokenizer.convert_ids_to_tokens(model.generate(**prompt, max_new_tokens=3, **options)[0])


@pytest.mark.parametrize("form", [list, dict])
def test_a_biased_token_is_still_the_one_that_is_generated(form):
    model = model_for(tokenizer := tokenizer_of("bpe"))
    (zebras,) = tokenizer.encode(" zebras", add_special_tokens=False)
    model.generation_config.sequence_bias = (
        [[[zebras], 100.0]] if form is list else {(zebras,): 100.0}
    )
    result = nc.trim_vocabulary(model, tokenizer, CORPUS)
    expected = generated(model, tokenizer)
    assert generated(result.model, result.tokenizer) == expected
    assert expected[-1].endswith("zebras")


def test_forced_tokens_are_renumbered_and_their_positions_are_not():
    model = model_for(tokenizer := tokenizer_of("bpe"))
    forced = [[1, None], [299, tokenizer.eos_token_id]]
    model.generation_config.forced_decoder_ids = forced
    result = nc.trim_vocabulary(model, tokenizer, CORPUS)
    expected = [[1, None], [299, result.tokenizer.eos_token_id]]
    assert result.model.generation_config.forced_decoder_ids == expected != forced


def test_a_token_beyond_the_models_table_stays_beyond_it():
    tokenizer = tokenizer_of("bpe")
    (model := model_for(tokenizer)).resize_token_embeddings(len(tokenizer))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    result = nc.trim_vocabulary(model, tokenizer, CORPUS)
    assert result.tokenizer.convert_tokens_to_ids("<image>") == result.model.config.vocab_size
    with pytest.raises(nc.ConfigError, match="'<image>', for which the model has no embedding"):
        nc.trim_vocabulary(model, tokenizer, ["the <image>"])
