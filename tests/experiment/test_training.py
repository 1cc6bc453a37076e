"""What the settings of `train` change, in a tiny text classifier."""

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

import nni_compress as nc
from nni_compress.training.task import Task
from tests.experiment import tiny

RUN = """
model: {hf: ./model}
data: {train: reviews.csv, batch_size: 8, classes: [good, bad]}
stages:
  - prune:
      config_list: {op_types: [Linear], op_partial_names: [.layer.], sparsity: 0.8}
      train: {epochs: 3, optimizer: {lr: 3e-3}, distill: {weight: 0.9}}
"""
TRAIN = "stages.0.prune.train"


@pytest.fixture(autouse=True)
def _files(tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tiny.WORDS), num_hidden_layers=2, initializer_range=0.2, **shape
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "model")
    vocabulary = {word: index for index, word in enumerate(tiny.WORDS)}
    transformers.BertTokenizer(vocabulary).save_pretrained(tmp_path / "model")
    tiny.write_reviews(tmp_path / "reviews.csv")
    (tmp_path / "run.yaml").write_text(RUN)


def test_hidden_states_stay_closer_to_the_dense_models_when_they_are_distilled(cli, tmp_path):
    def states(folder=None):
        model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "model")
        model = nc.load(model, tmp_path / folder / "model.safetensors") if folder else model
        return model.eval().bert(torch.tensor([[2, 8, 8, 5, 7, 3]])).last_hidden_state

    assert cli("run", "run.yaml", "--out", "plain")[0] == 0
    assert cli("run", "run.yaml", f"{TRAIN}.distill.hidden=1", "--out", "hidden")[0] == 0
    plain, hidden = ((states(name) - states()).square().mean() for name in ("plain", "hidden"))
    assert hidden < 0.7 * plain


def test_hidden_states_are_refused_for_a_model_without_blocks(cli):
    cut = "config_list: {op_types: default, sparsity: 0.5}"
    stages = f"stages=[prune: {{{cut}, train: {{epochs: 1, distill: {{hidden: 1}}}}}}]"
    code, _, errors = cli(
        "run", "run.yaml", "model={name: lenet300}", "data={name: digits}", stages
    )
    assert code == 2
    assert "'hidden' needs a stack of blocks" in errors


def test_short_epochs_have_other_batches_each_and_the_schedule_fits_them(cli, monkeypatch):
    loss, seen, rates = Task.loss, [], []

    def note(task, logits, batch, *args):
        seen.extend([str(batch)] * logits.requires_grad)
        return loss(task, logits, batch, *args)

    monkeypatch.setattr(Task, "loss", note)
    schedule = f"{TRAIN}.scheduler={{name: CosineAnnealingLR, interval: step}}"
    with register_optimizer_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"])):
        assert cli("run", "run.yaml", f"{TRAIN}.steps_per_epoch=2", schedule)[0] == 0
    assert len(set(seen)) == len(seen) == 6
    assert rates[3] == pytest.approx(rates[0] / 2)
