"""The command `compress`, and GGUF from an experiment."""

import json

import gguf
import pytest
import transformers

import nni_compress as nc
from nni_compress.experiment import checkpoint, one_file
from tests import zoo
from tests.experiment.support import interrupt_at_block, result_in
from tests.experiment.test_records import LINES
from tests.gguf_files.support import language_model, tokenizer_of
from tests.support import run_python


@pytest.fixture(autouse=True)
def _files(tmp_path):
    language_model(max_position_embeddings=32).save_pretrained(tmp_path / "model")
    tokenizer_of().save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text(LINES * 40, encoding="utf-8")


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {"model", "chats.jsonl"}


@pytest.mark.parametrize("data", [[], ["--data", "chats.jsonl"]])
def test_one_command_leaves_one_file_of_the_size(data, cli, tmp_path):
    code, printed, _ = cli("compress", "model", "-o", "it's small.gguf", "--size", "100KB", *data)
    assert code == 0
    assert names_in(tmp_path) == {"it's small.gguf"}
    assert 97_000 < (tmp_path / "it's small.gguf").stat().st_size <= 100_000
    assert "a KL divergence of" in printed
    assert f"""llama-server -m '{tmp_path}/it'"'"'s small.gguf'""" in printed


@pytest.mark.parametrize("is_large", [False, True])
def test_a_stopped_run_resumes_with_its_text_and_its_blocks(is_large, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(one_file, "needs_offloading", lambda _: is_large)
    command = "compress", "model", "--size", "100KB", "-o"
    assert cli(*command, "whole.gguf")[0] == 0
    written = interrupt_at_block(2, monkeypatch)
    assert cli(*command, "m.gguf")[0] == 1
    assert "add --resume" in cli(*command, "m.gguf")[2]
    monkeypatch.delattr(checkpoint, "write_windows")
    assert cli(*command, "m.gguf", "--resume")[0] == 0
    assert written == [0, 1, 1]
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert names_in(tmp_path) == {"m.gguf", "whole.gguf"}


@pytest.mark.parametrize("out", ["m.safetensors", "folder", "m.onnx"])
def test_the_other_runtimes_print_lines_that_load_their_files(out, cli):
    code, printed, _ = cli("compress", "model", "-o", out, "data.own_text=12")
    assert code == 0
    exec(printed.partition("To run it:\n")[2], names := {})
    assert names.keys() & {"model", "session"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model -o m.onnx --for llama.cpp", "end that name in '.gguf'"),
        ("model -o m.gguf --for lama", "did you mean 'llama.cpp'"),
        ("model -o m.gguf --size 10KB", "the smallest file has"),
        ("model -o m.gguf --size 90", "such as '90MB'"),
        ("model -o m.gguf --latency 0.5", "which we can't time"),
        ("model -o m.safetensors --bits 3", "must be 8 or 4 for torch"),
        ("model -o m.gguf --data none.jsonl", "there is no such file"),
        ("model -o model", "the only copy"),
        ("model -o model/model.safetensors", "the only copy"),
        ("model -o m.gguf stages.0.quantize.own_text=9", "set data.own_text"),
        ("./none -o m.gguf", "there is no folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(arguments, message, cli, tmp_path):
    code, _, errors = cli("compress", *arguments.split())
    assert (code, names_in(tmp_path)) == (2, set())
    assert message in errors


def test_a_folder_fits_its_size_with_all_that_is_in_it(cli, tmp_path):
    assert cli("compress", "model", "-o", "small", "--size", "150KB", "data.own_text=12")[0] == 0
    assert 130_000 < sum(f.stat().st_size for f in (tmp_path / "small").iterdir()) <= 150_000
    assert names_in(tmp_path) == {"small"}


@pytest.mark.parametrize("name", ["BertModel", "LlamaForSequenceClassification"])
def test_another_model_is_not_taken_for_a_language_model(name, cli, tmp_path):
    model = zoo.from_transformers(name, zoo.SMALL | {"tie_word_embeddings": True})
    model.save_pretrained(tmp_path / "model")
    code, _, errors = cli("compress", "model", "-o", "m.safetensors")
    assert code == 2
    assert "it needs labelled data" in errors


def test_help_has_examples_and_imports_no_torch():
    script = "import atexit, sys, nni_compress_cli as cli\n"
    script += (
        "atexit.register(lambda: print('torch' in sys.modules))\ncli.parse(['compress', '-h'])"
    )
    printed = run_python("-c", script)
    assert "-o small.gguf --size 90MB" in printed
    assert printed.endswith("False\n")


def test_an_experiment_exports_gguf_and_can_add_it_later(cli, tmp_path):
    stages = [{"quantize": {"runtime": "llama.cpp", "format": "q5_0"}}]
    (tmp_path / "e.yaml").write_text(json.dumps({"model": {"hf": "./model"}, "stages": stages}))
    assert cli("run", "e.yaml", "--out", "run")[0] == 0
    code, printed, _ = cli("run", "e.yaml", "--out", "run", "--resume", "export=gguf")
    assert (code, "llama-server -m" in printed) == (0, True)
    file = tmp_path / "run" / "model.gguf"
    assert result_in(tmp_path / "run")["gguf_bytes"] == file.stat().st_size
    assert "Q5_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    nc.load(transformers.LlamaForCausalLM.from_pretrained("model"), "run/model.safetensors")
    errors = cli("check", "e.yaml", "export=gguf", "stages.0.quantize.runtime=torch")[2]
    assert "give this stage runtime: llama.cpp" in errors
