"""`export_pretrained` replaces only what it wrote, and never leaves a folder of two models."""

import itertools
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers

import nni_compress as nc
from tests import zoo
from tests.surgery.test_vocabulary import CORPUS, model_for, tokenizer_of

TOKENS = torch.arange(14).view(2, 7)


def llama(blocks=2):
    return zoo.from_transformers(
        "LlamaForCausalLM", zoo.SMALL | {"num_hidden_layers": blocks}
    ).eval()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_is_refused(model, folder, cause, **options):
    before = contents(folder)
    with pytest.raises(nc.ConfigError, match=cause):
        nc.export_pretrained(model, folder, **options)
    assert contents(folder) == before


def test_an_earlier_export_is_replaced_and_other_files_stay(tmp_path):
    names = "README.md", "model-epoch3.safetensors", "best.bin", "checkpoint-9/model.safetensors"
    (tmp_path / "checkpoint-9").mkdir()
    for name in names:
        (tmp_path / name).write_text("mine")
    for model in (llama(3), llama(2)):
        nc.export_pretrained(model, tmp_path)
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}
    assert type(model).from_pretrained(tmp_path)(TOKENS).logits.equal(model(TOKENS).logits)


def test_the_shards_of_an_earlier_export_go(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nni_compress.formats.pretrained._SHARD_SIZE", "40KB")
        nc.export_pretrained(nc.quantize(llama(), TOKENS, activations=None).model, tmp_path)
    assert len(list(tmp_path.glob("model*"))) > 2
    nc.export_pretrained(llama(), tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "config.json"])
def test_a_users_file_that_is_in_the_way_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert_is_refused(llama(), tmp_path, f"holds '{name}'")


def test_weights_that_were_saved_over_an_export_are_the_users(tmp_path):
    nc.export_pretrained(llama(), tmp_path)
    llama().save_pretrained(tmp_path)
    assert_is_refused(llama(), tmp_path, "holds 'model.safetensors'")


def test_the_folder_that_the_model_came_from_is_refused_by_any_name(tmp_path):
    nc.export_pretrained(llama(), source := tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    small = nc.quantize(transformers.AutoModelForCausalLM.from_pretrained(source), TOKENS).model
    for name in ("source", "link", "source/../source"):
        assert_is_refused(small, tmp_path / name, "was loaded from")


def test_an_adapter_in_the_folder_or_in_the_model_is_refused(tmp_path):
    lora = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"])).eval()
    small = nc.quantize(lora, {"input_ids": TOKENS}).model
    for each in (small, small.base_model.model):
        assert_is_refused(each, tmp_path, "merge it")
    lora.save_pretrained(tmp_path)
    assert_is_refused(lora.merge_and_unload(), tmp_path, "holds an adapter")


def test_a_model_never_lies_beside_a_tokenizer_with_other_ids(tmp_path):
    model = model_for(tokenizer := tokenizer_of("bpe"))
    result = nc.trim_vocabulary(model, tokenizer, CORPUS)
    assert_is_refused(result.model, tmp_path, "mean other words", tokenizer=tokenizer)
    nc.export_pretrained(model, tmp_path, tokenizer=tokenizer)
    assert_is_refused(result.model, tmp_path, "mean other words")
    nc.export_pretrained(result.model, tmp_path, tokenizer=result.tokenizer)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path)) == len(result.tokenizer)
    assert_is_refused(model, tmp_path, "holds a trimmed tokenizer")


class Killed(BaseException):
    pass


def test_after_a_kill_the_folder_is_one_model_or_none(tmp_path, monkeypatch):
    old, new, replace, outcomes = llama(2), llama(3), Path.replace, []
    for last in itertools.count():
        nc.export_pretrained(old, folder := tmp_path / str(last))
        steps = iter(range(last, -1, -1))

        def dying(source, target, steps=steps):
            if not next(steps, 0):
                raise Killed
            return replace(source, target)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Path, "replace", dying)
            nc.export_pretrained(new, folder)
            break
        try:
            logits = type(old).from_pretrained(folder)(TOKENS).logits
            outcomes.append([logits.equal(each(TOKENS).logits) for each in (old, new)].index(True))
        except OSError:
            outcomes.append(None)
        nc.export_pretrained(new, folder)
        assert type(old).from_pretrained(folder)(TOKENS).logits.equal(new(TOKENS).logits)
    assert set(outcomes) == {0, None, 1}


def test_what_a_killed_export_staged_is_removed_by_the_next(tmp_path):
    (left := tmp_path / ".0123456789ab.partial").mkdir()
    (left / "model.safetensors").touch()
    nc.export_pretrained(llama(), tmp_path)
    assert not left.exists()
