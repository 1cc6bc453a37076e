import csv
import json
import shutil

import pytest
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

import nni_compress as nc
from nni_compress.integrations import lightning as for_lightning
from nni_compress.integrations import transformers as for_transformers
from tests.forking import run_forked
from tests.integrations import trainers
from tests.integrations.trainers import LAYER, LAYERS, RECIPES, RUNS, outcome
from tests.support import assert_same, run_python, traces_of_pruning, zeros

BY_EPOCH = (nc.AGPPruner, [LAYERS | {"final_sparsity": 0.8, "end_epoch": 4}], {})
CUT_BY_EPOCH = [0, 90, 123, 128]
STOPS = {
    "lightning": ["epoch=0.ckpt", "step=6.ckpt"],
    "transformers": ["checkpoint-4", "checkpoint-6"],
}


@pytest.mark.parametrize("name", RUNS)
def test_saving_changes_nothing_and_a_new_process_resumes_to_the_same_end(name, tmp_path):
    expected = {}
    for recipe in RECIPES:
        expected[recipe] = outcome(*RUNS[name](recipe, tmp_path / "unsaved", saves=False))
        assert min(zeros(mask) for mask in expected[recipe][1].values()) >= 10
        assert_same(outcome(*RUNS[name](recipe, tmp_path / recipe)), expected[recipe])
        (moved := tmp_path / "moved" / recipe).mkdir(parents=True)
        for stop in STOPS[name]:
            shutil.move(tmp_path / recipe / stop, moved / stop)
    run_forked("-m", "tests.integrations.trainers", name, tmp_path / "moved")
    for recipe in RECIPES:
        for stop in STOPS[name]:
            resumed = torch.load(tmp_path / "moved" / recipe / f"{stop}.outcome")
            assert_same(resumed, expected[recipe])


def test_all_three_loops_give_equal_taylor_scores(tmp_path):
    config = [LAYERS | {"sparsity": 0.5}]
    model = trainers.bert().train()
    optimizer = trainers.optimizer_for(model)
    plain = nc.TaylorFOWeightFilterPruner(model, config, optimizer, 3)
    plain.compress()
    for batch in DataLoader(trainers.samples(), 4):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    expected = plain.masker.score(plain.wrapper(LAYER))
    assert expected.min() > 0
    for run in RUNS.values():
        recipe = nc.TaylorFOWeightFilterPruner, config, {"statistics_batch_num": 3}
        pruner = run(recipe, tmp_path, saves=False)[1].pruner
        assert_same(pruner.masker.score(pruner.get_modules_wrapper()[0]), expected)


def test_lightning_validates_logs_and_saves_the_same_masks(tmp_path):
    logger = CSVLogger(tmp_path, "log", version=0)
    model, _ = trainers.with_lightning(BY_EPOCH, tmp_path, logger=logger, log_every_n_steps=1)
    with (tmp_path / "log/version_0/metrics.csv").open() as file:
        logged = [round(160 * float(row["sparsity"])) for row in csv.DictReader(file)]
    saved = []
    for epoch in range(4):
        plain = trainers.Classifier.load_from_checkpoint(tmp_path / f"epoch={epoch}.ckpt")
        saved.append(zeros(plain.net.get_submodule(LAYER).weight))
    assert model.validated == logged == saved == CUT_BY_EPOCH
    assert traces_of_pruning(model) == traces_of_pruning(plain)


def test_the_trainer_logs_and_saves_the_same_masks(tmp_path):
    every_epoch = dict.fromkeys(["save_strategy", "logging_strategy", "eval_strategy"], "epoch")
    trainers.with_transformers(BY_EPOCH, tmp_path, report_to="tensorboard", **every_epoch)
    saved = []
    for step in (3, 6, 9, 12):
        plain, info = transformers.BertForSequenceClassification.from_pretrained(
            tmp_path / f"checkpoint-{step}", output_loading_info=True
        )
        assert not info["missing_keys"]
        saved.append(zeros(plain.get_submodule(LAYER).weight))
    history = json.loads((tmp_path / "checkpoint-12/trainer_state.json").read_text())["log_history"]
    logged = [round(160 * logs["sparsity"]) for logs in history if "eval_loss" in logs]
    curves = EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    drawn = sorted({round(160 * point.value) for point in curves.Scalars("train/sparsity")})
    assert saved == logged == drawn == CUT_BY_EPOCH


@pytest.mark.filterwarnings("ignore:pruning of .* is unfinished")
def test_the_best_model_comes_back_with_its_own_masks(tmp_path):
    settings = dict.fromkeys(["save_strategy", "eval_strategy"], "epoch")
    settings |= {"metric_for_best_model": "loss", "greater_is_better": True}
    model, _ = trainers.with_transformers(
        BY_EPOCH, tmp_path, load_best_model_at_end=True, **settings
    )
    state = json.loads((tmp_path / "checkpoint-12/trainer_state.json").read_text())
    assert state["best_global_step"] < 12
    assert_same(
        model.state_dict(), type(model).from_pretrained(state["best_model_checkpoint"]).state_dict()
    )


def test_a_checkpoint_without_the_pruners_state_is_refused(tmp_path):
    trainers.with_transformers(BY_EPOCH, tmp_path)
    (tmp_path / "checkpoint-2/pruner.pt").unlink()
    with pytest.raises(nc.ConfigError, match="checkpoint-2' has no pruner.pt"):
        trainers.with_transformers(BY_EPOCH, tmp_path, resume=tmp_path / "checkpoint-2")


def test_lightning_goes_on_when_fit_is_called_again(tmp_path):
    with pytest.warns(UserWarning, match="the schedule goes on to 80.0%"):
        model, callback = trainers.with_lightning(BY_EPOCH, tmp_path, max_epochs=2)
    model.trainer.fit_loop.max_epochs = 4
    model.trainer.fit(model, *[DataLoader(trainers.samples()[:4], 4)] * 2)
    assert model.validated == CUT_BY_EPOCH
    assert callback.pruner.step == 8


@pytest.mark.parametrize("name", RUNS)
def test_without_finalize_the_masks_go_on_holding(name, tmp_path):
    recipe = nc.LevelPruner, [LAYERS | {"sparsity": 0.5}], {"finalize": False}
    model, _ = RUNS[name](recipe, tmp_path, saves=False)
    layer = getattr(model, "net", model).get_submodule(LAYER)
    layer(torch.ones(8)).sum().backward()
    torch.optim.SGD(layer.parameters()).step()
    assert zeros(layer.weight) == 80


@pytest.mark.parametrize("module", [for_lightning, for_transformers])
@pytest.mark.parametrize(
    ("kind", "entry", "arguments", "message"),
    [
        ("agp", {}, {}, "must be a pruner's class"),
        (nc.LevelPruner, {"sparsity": 50}, {}, "did you mean 0.5"),
        (nc.LevelPruner, {"sparsity": 0.5}, {"globl_sort": True}, "'global_sort'"),
        (nc.LevelPruner, {"sparsity": 0.5}, {"optimizer": None}, "from the trainer"),
        (nc.LevelPruner, {"sparsity": 0.5}, {"finalize": "no"}, "true or false"),
        (nc.L1FilterPruner, {"pattern": "2:4"}, {}, "cuts whole filters"),
        (nc.AGPPruner, {"final_sparsity": 0.5}, {}, "'end_epoch' is missing"),
        (nc.OneshotPruner, {"sparsity": 0.5}, {"pruning_algorithm": "levl"}, "'level'"),
        (nc.SlimPruner, {"sparsity": 0.5}, {"penalty": 1e-4}, "before the cut"),
    ],
)
def test_a_wrong_argument_raises_at_once(module, kind, entry, arguments, message):
    with pytest.raises(nc.ConfigError, match=message):
        module.PruningCallback(kind, [LAYERS | entry], **arguments)


@pytest.mark.parametrize("name", RUNS)
def test_a_missing_layer_raises_before_the_first_step(name, tmp_path):
    recipe = nc.LevelPruner, [{"op_partial_names": ["clasifier"], "sparsity": 0.5}], {}
    with pytest.raises(nc.ConfigError, match="did you mean 'classifier'"):
        RUNS[name](recipe, tmp_path)
    assert not list(tmp_path.glob("*"))


DDP = """
import sys, torch
from tests.integrations import trainers

def save(self):
    torch.save(self.state_dict(), f"{sys.argv[2]}/rank{self.global_rank}.pt")

trainers.Classifier.on_train_end = save
if __name__ == "__main__":
    settings = {"strategy": sys.argv[1], "devices": 2, "max_epochs": 6}
    trainers.with_lightning("statistics", sys.argv[2], **settings)
"""


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_lightnings_ranks_end_with_the_same_sparse_weights(strategy, tmp_path):
    (tmp_path / "script.py").write_text(DDP)
    run_python(tmp_path / "script.py", strategy, tmp_path)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert_same(first, second)
    assert zeros(first[f"net.{LAYER}.weight"]) == 80


def test_a_just_in_time_checkpoint_resumes_to_the_same_end(tmp_path, monkeypatch):
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    def request_at_step_5(self, args, state, control, **_):
        self.jit_manager.is_checkpoint_requested = state.global_step == 4

    expected = outcome(*trainers.with_transformers("steps", tmp_path, saves=False))
    monkeypatch.setattr(JITCheckpointCallback, "on_optimizer_step", request_at_step_5)
    with pytest.warns(UserWarning, match="unfinished"):
        trainers.with_transformers("steps", tmp_path, saves=False, enable_jit_checkpoint=True)
    resumed = trainers.with_transformers("steps", tmp_path, resume=tmp_path / "checkpoint-5")
    assert_same(outcome(*resumed), expected)


@pytest.mark.parametrize("name", RUNS)
def test_simulated_rounding_resumes_to_the_same_integers(name, tmp_path):
    recipe = nc.QATQuantizer, [LAYERS | {"quant_bits": 4}], {}
    _, whole = RUNS[name](recipe, tmp_path)
    _, resumed = RUNS[name](recipe, tmp_path / "on", saves=False, resume=tmp_path / STOPS[name][1])
    states = [each.pruner.convert().model.state_dict() for each in (whole, resumed)]
    assert any(key.endswith("weight.input_range") for key in states[0])
    assert_same(*states)


def test_a_pruners_state_with_a_flipped_bit_is_refused(tmp_path):
    trainers.with_transformers(BY_EPOCH, tmp_path)
    content = bytearray((file := tmp_path / "checkpoint-6/pruner.pt").read_bytes())
    mask = max(torch.load(file)["masks"].values(), key=torch.numel)
    content[content.index(mask.numpy().tobytes())] ^= 1
    file.write_bytes(content)
    with pytest.raises(nc.ConfigError, match="pruner.pt': it is damaged"):
        trainers.with_transformers(BY_EPOCH, tmp_path, resume=file.parent)
