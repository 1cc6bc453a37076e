"""From a model's name to a quantised folder, with the weights in memory and on disk."""

import pytest
import torch
import transformers

from tests import zoo
from tests.experiment.support import interrupt_at_block, result_in
from tests.experiment.test_pretrained import WORDS, tokenizer

pytest.importorskip("compressed_tensors")

RUN = """
model: {hf: ./model}
data: {train: text.txt, max_length: 16}
stages:
  - prune: {pruning_algorithm: wanda, config_list: {op_names: ["*.up_proj"], pattern: "2:4"}}
  - quantize: {bits: 4}
export: pretrained
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    settings = zoo.SMALL | {"vocab_size": len(WORDS), "tie_word_embeddings": True}
    zoo.from_transformers("LlamaForCausalLM", settings).save_pretrained(tmp_path / "model")
    tokenizer(eos_token="</s>").save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(WORDS[i] for i in torch.randint(4, 7, (2000,))))
    (tmp_path / "run.yaml").write_text(RUN)


def test_an_offloaded_run_resumes_and_ends_like_one_in_memory(cli, tmp_path, monkeypatch):
    code, printed, _ = cli("run", "run.yaml", "--out", "whole")
    assert code == 0
    assert "KL divergence" in printed
    written = interrupt_at_block(4, monkeypatch)
    command = "run", "run.yaml", "model.offload=true", "--out", "disk", "--resume"
    assert cli(*command)[0] != 0
    assert cli(*command)[0] == 0
    assert written == [0, 1, 0, 1, 1]

    whole, disk = result_in(tmp_path / "whole"), result_in(tmp_path / "disk")
    for side in ("dense", "compressed"):
        for key in ("metric", "params", "macs", "nonzeros"):
            assert disk[side][key] == pytest.approx(whole[side][key], 0.01)
    assert [row["dense"] for row in disk["generations"]] == [
        r["dense"] for r in whole["generations"]
    ]
    assert "What each model writes" in (tmp_path / "disk/report.html").read_text()
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "disk/pretrained")
    assert stock.model.layers[0].mlp.up_proj.weight_packed.dtype == torch.int32


@pytest.mark.parametrize("stages", ["[shrink]", "[]", "[{auto: {latency: 0.5}}]"])
def test_what_needs_the_whole_model_is_refused(cli, stages):
    code, _, errors = cli("check", "run.yaml", "model.offload=true", f"stages={stages}")
    assert (code, "an offloaded model" in errors) == (2, True)


def test_an_offloaded_model_is_searched(cli, tmp_path):
    stages = "stages=[{auto: {params: 0.9, uniform: true}}]"
    assert cli("run", "run.yaml", "model.offload=true", stages, "--out", "disk")[0] == 0
    small, dense = (
        transformers.AutoConfig.from_pretrained(p) for p in ("disk/pretrained", "model")
    )
    assert (
        small.intermediate_size * small.num_attention_heads
        < dense.intermediate_size * dense.num_attention_heads
    )
