"""Our files in llama.cpp's own programs, which must be on the PATH."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import nullcontext, suppress
from functools import partial

import gguf
import pytest
import torch
import transformers

import nni_compress as nc
from nni_compress.runtimes import RUNTIMES
from nni_compress.surgery.edits import DropBranch, DropModule, Surgery
from tests.gguf_files.support import (
    KINDS,
    MODELS,
    TEXTS,
    language_model,
    token_batches,
    tokenizer_of,
    with_an_outlier,
)

pytestmark = [
    pytest.mark.llama_cpp,
    pytest.mark.filterwarnings("ignore:The context is|the quantised model is badly"),
]
PROMPT = " ".join(TEXTS[:3]).strip()
REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "EleutherAI/pythia-70m",
]


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@torch.no_grad()
def error_in_llama_cpp(model, folder, tokenizer=None, prompt=PROMPT, reference=None):
    """Return the median over the tokens, since a near tie may send a few to other experts."""
    tokenizer = tokenizer or tokenizer_of()
    nc.export_gguf(model, file := folder / "model.gguf", tokenizer=tokenizer)
    options = ["-c", "256", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
    run("llama-results", "-m", file, "--output", folder / "out.gguf", "-p", prompt, *options)
    ids, logits = (torch.tensor(t.data) for t in gguf.GGUFReader(folder / "out.gguf").tensors)
    assert ids.tolist() == tokenizer.encode(prompt)
    expected = (reference or model)(ids[None].long()).logits[0].float()
    return float(
        ((logits.view_as(expected) - expected).norm(dim=1) / expected.norm(dim=1)).median()
    )


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_torchs_logits(name, tmp_path):
    # llama.cpp reads GELU from a table of float16s, and has only the form with tanh.
    bound = 1e-3 if name.startswith(("gpt", "gemma")) else 2e-5
    assert error_in_llama_cpp(language_model(name), tmp_path) < bound


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_does(dtype, tmp_path):
    assert error_in_llama_cpp(language_model().to(dtype), tmp_path) < 5 * torch.finfo(dtype).eps


# We round each layer's input to bytes, but a build with BLAS doesn't for a prompt this long.
# Rounding the weights to 5 bits would do more harm.
ROUNDED_INPUTS = 0.04


@pytest.mark.parametrize("format", [each.name for each in RUNTIMES["llama.cpp"].own_formats()])
def test_each_format_gives_the_quantised_models_logits(format, tmp_path):
    entries, batches = [{"op_types": ["default"], "format": format}], token_batches()
    model = language_model("llama-3", 256)
    small = nc.quantize(model, batches[0], batches, runtime="llama.cpp", config_list=entries).model
    assert error_in_llama_cpp(small, tmp_path) < ROUNDED_INPUTS


@pytest.mark.parametrize("format", ["q6_k", "q8_0"])
def test_inputs_are_rounded_as_in_llama_cpp(format, tmp_path):
    entries = [{"op_names": ["lm_head"], "format": format}]
    options = {"runtime": "llama.cpp", "config_list": entries}
    small = nc.quantize(with_an_outlier(), token_batches()[0], **options).model
    error = partial(error_in_llama_cpp, small, tmp_path, prompt=PROMPT[:20].strip())
    assert error() < error(reference=nc.dequantize(small)) / 20


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_does_once_quantised(name, tmp_path):
    model, batches = language_model(name), token_batches()
    small = nc.quantize(model, batches[0], batches, runtime="llama.cpp", bits=4).model
    assert error_in_llama_cpp(small, tmp_path) < ROUNDED_INPUTS


@pytest.mark.parametrize("name", ["llama-3", "qwen2", "qwen3_moe", "phi3", "gpt2", "gpt_neox"])
def test_a_model_that_lost_width_does(name, tmp_path):
    batches = token_batches()
    small = nc.auto_compress(language_model(name), batches[0], batches, macs=0.7).model
    assert error_in_llama_cpp(small, tmp_path) < 1e-3
    small = nc.quantize(small, batches[0], runtime="llama.cpp").model
    assert error_in_llama_cpp(small, tmp_path) < ROUNDED_INPUTS


def test_a_model_that_lost_blocks_branches_and_tokens_does(tmp_path):
    edits = [DropModule("model.layers.0"), DropBranch("model.layers.1.mlp", 0)]
    edits.append(DropBranch("model.layers.0.self_attn", 2))
    model = Surgery(edits).apply(language_model(num_hidden_layers=4))
    trimmed = nc.trim_vocabulary(model, tokenizer_of(), TEXTS[:1])
    assert error_in_llama_cpp(trimmed.model, tmp_path, trimmed.tokenizer) < 2e-5


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
def test_each_tokenizer_gives_the_same_ids(kind, tmp_path):
    load = transformers.AutoTokenizer.from_pretrained if "/" in kind else tokenizer_of
    tokenizer = load(kind)
    model = language_model(vocab_size=len(tokenizer) + 3)
    nc.export_gguf(model, file := tmp_path / "model.gguf", tokenizer=tokenizer)
    texts = [*TEXTS]
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": TEXTS[0]}]
        texts.append(tokenizer.apply_chat_template(chat, tokenize=False))
    for text in texts:
        (tmp_path / "text").write_bytes(text.encode())
        ids = run("llama-tokenize", "-m", file, "-f", tmp_path / "text", "--ids", "--no-escape")
        assert json.loads(ids) == tokenizer.encode(text)


def test_the_server_chats_as_transformers_does(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL[0], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL[0])
    nc.export_gguf(model, file := tmp_path / "model.gguf", tokenizer=tokenizer)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", file, "--port", str(port), "-t", "1", "-c", "256"]
    body = json.dumps({"messages": chat, "temperature": 0, "max_tokens": 40}).encode()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            choice = _first_answer(f"http://127.0.0.1:{port}/v1/chat/completions", body)
        finally:
            server.kill()
    assert choice["finish_reason"] == "stop"
    assert choice["message"]["content"] == tokenizer.decode(answer, skip_special_tokens=True)


def _first_answer(address, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(120):
        with suppress(OSError), opener.open(address, body) as response:
            return json.load(response)["choices"][0]
        time.sleep(0.5)
    raise TimeoutError("the server didn't start")


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "llama-3"])
def test_a_model_that_lost_experts_or_hidden_width_gives_torchs_logits(name, tmp_path):
    model, batches = language_model(name), token_batches()
    units = ["hidden"] if name == "llama-3" else ["experts", "hidden"]
    config = [{"unit": unit, "sparsity": 0.5 if unit == "hidden" else 0.25} for unit in units]
    nc.L1FilterPruner(model, config, dummy_input=batches[0]).compress()
    with pytest.raises(nc.ConfigError, match="masked experts") if units[1:] else nullcontext():
        nc.export_gguf(model, tmp_path / "masked.gguf", tokenizer=tokenizer_of())
    small = nc.shrink(model, batches[0]).model
    assert small.config.hidden_size == model.config.hidden_size // 2
    assert error_in_llama_cpp(small, tmp_path) < 1e-3
