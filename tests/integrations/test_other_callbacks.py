"""Pruning beside a trainer's own features: averaging, tuners, restarts and rotated checkpoints."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

import nni_compress as nc
from nni_compress.integrations import lightning as for_lightning
from nni_compress.integrations import transformers as for_transformers
from tests.integrations import trainers
from tests.integrations.trainers import LAYER, outcome
from tests.support import assert_same, traces_of_pruning, zeros

GRADUAL = [{"op_names": ["layer"], "final_sparsity": 0.8, "end_epoch": 3}]
CUT_BY_EPOCH = [0, 70, 80, 80]
DATA = DataLoader(torch.randn(16, 20, generator=torch.Generator().manual_seed(0)), 4)
AVERAGES = {
    "ema": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "mean": callbacks.WeightAveraging,
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1),
}


class Regressor(lightning.LightningModule):
    def __init__(self, *, has_norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.norm = nn.Linear(20, 5), nn.BatchNorm1d(5) if has_norm else nn.Identity()
        self.validated, self.lr = [], 0.01

    def training_step(self, batch):
        return (self.norm(self.layer(batch)) - batch[:, :5]).square().mean()

    def validation_step(self, batch):
        self.validated.append(zeros(self.layer.weight))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


def fit(model, folder, *others, resume=None, **settings):
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[*others, callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
        num_sanity_val_steps=0,
        **{"max_epochs": 4, "limit_val_batches": 1} | settings,
    )
    trainer.fit(model, DATA, DATA, ckpt_path=resume)
    return trainer


def gradual(**arguments):
    return for_lightning.PruningCallback(nc.AGPPruner, GRADUAL, **arguments)


def zeros_in(checkpoint):
    return zeros(torch.load(checkpoint, weights_only=False)["state_dict"]["layer.weight"])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("average", AVERAGES)
def test_an_average_is_validated_saved_and_left_with_the_masks_zeros(average, order, tmp_path):
    model, pruning = Regressor(), gradual(finalize=False)
    fit(model, tmp_path, *[pruning, AVERAGES[average]()][::order])
    saved = [zeros_in(tmp_path / f"epoch={epoch}.ckpt") for epoch in range(4)]
    assert model.validated == saved == CUT_BY_EPOCH
    assert_same(model.layer.weight != 0, pruning.pruner.masks["layer.weight"])


def test_the_kept_weights_are_the_average_also_without_validation(tmp_path):
    history = []

    class Recorder(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            history.append(model.layer.weight.detach().clone())

    model, pruning = Regressor(), gradual()
    trainer = fit(model, tmp_path, pruning, AVERAGES["mean"](), Recorder(), limit_val_batches=0)
    expected = torch.stack(history).mean(0) * pruning.pruner.masks["layer.weight"]
    torch.testing.assert_close(model.layer.weight.detach(), expected)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert zeros_in(tmp_path / "epoch=3.ckpt") == zeros_in(tmp_path / "after.ckpt") == 80


def test_an_averaged_run_resumes_to_the_same_end(tmp_path):
    fit(whole := Regressor(), tmp_path / "a", gradual(), AVERAGES["ema"]())
    stop = tmp_path / "a/epoch=1.ckpt"
    fit(resumed := Regressor(), tmp_path / "b", gradual(), AVERAGES["ema"](), resume=stop)
    assert_same(resumed.state_dict(), whole.state_dict())


def test_swa_measures_batch_norm_on_the_masked_average(tmp_path):
    fit(model := Regressor(has_norm=True), tmp_path, gradual(), AVERAGES["swa"]())
    assert zeros(model.layer.weight) == 80
    torch.testing.assert_close(model.norm.running_mean, model.layer(DATA.dataset).mean(0).detach())


@pytest.mark.parametrize("epoch", [None, 1])
def test_a_search_for_the_learning_rate_leaves_the_schedule_alone(epoch, tmp_path):
    class Finder(callbacks.LearningRateFinder):
        def on_fit_start(self, trainer, model):
            if epoch is None:
                self.lr_find(trainer, model)

        def on_train_epoch_start(self, trainer, model):
            if trainer.current_epoch == epoch:
                self.lr_find(trainer, model)

    model, pruning = Regressor(), gradual()
    trainer = fit(model, tmp_path, pruning, Finder(num_training_steps=3, update_attr=False))
    assert (pruning.pruner.step, zeros(model.layer.weight)) == (trainer.global_step, 80)
    assert pruning.state_dict()["epoch"] == 3
    assert traces_of_pruning(model) == traces_of_pruning(Regressor())


def trainer_in(folder, *others, **settings):
    callback = trainers.callback_for(for_transformers, "steps")
    defaults = {"max_steps": 12, "per_device_train_batch_size": 4, "report_to": "none"}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    return transformers.Trainer(
        trainers.bert(), arguments, train_dataset=trainers.samples(), callbacks=[callback, *others]
    )


@pytest.mark.parametrize("step", [0, 5])
def test_the_trainer_restarts_after_running_out_of_memory(step, tmp_path):
    class Once(transformers.TrainerCallback):
        has_failed = False

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step and not self.has_failed:
                self.has_failed = True
                raise RuntimeError("CUDA out of memory.")

    (trainer := trainer_in(tmp_path, Once(), auto_find_batch_size=True)).train()
    assert zeros(trainer.model.get_submodule(LAYER).weight) == 128
    assert traces_of_pruning(trainer.model) == traces_of_pruning(trainers.bert())


def test_the_state_is_in_a_checkpoint_before_older_ones_are_deleted(tmp_path, monkeypatch):
    rotate, found = transformers.trainer.rotate_checkpoints, []

    def look_and_rotate(**arguments):
        found.extend((each / "pruner.pt").exists() for each in tmp_path.glob("checkpoint-*"))
        rotate(**arguments)

    monkeypatch.setattr(transformers.trainer, "rotate_checkpoints", look_and_rotate)
    (trainer := trainer_in(tmp_path, save_steps=4, save_total_limit=1)).train()
    assert found == [True] * 5
    trainer.train()
    assert zeros(trainer.model.get_submodule(LAYER).weight) == 128


def test_the_trainer_resumes_within_an_epoch_while_restoring_its_callbacks(tmp_path):
    expected = outcome(*trainers.with_transformers("steps", tmp_path, save_steps=4))
    settings = {
        "resume": tmp_path / "checkpoint-4",
        "restore_callback_states_from_checkpoint": True,
    }
    assert_same(outcome(*trainers.with_transformers("steps", tmp_path, **settings)), expected)


def test_each_trial_of_a_hyperparameter_search_is_pruned_from_the_start(tmp_path):
    trainer = trainer_in(tmp_path, save_steps=1)
    trainer.model_init = trainers.bert
    trainer.eval_dataset = trainers.samples()
    trainer.hyperparameter_search(lambda trial: {}, n_trials=2, backend="optuna")
    for run in ("run-0", "run-1"):
        states = [torch.load(tmp_path / run / f"checkpoint-{step}/pruner.pt") for step in (1, 12)]
        assert [state["step"] for state in states] == [1, 12]
        assert zeros(states[1]["masks"][f"{LAYER}.weight"]) == 128
