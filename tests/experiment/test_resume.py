import errno
import json
import random
import resource
import time

import pytest
import torch
from safetensors import safe_open

import nni_compress as nc
from nni_compress.experiment.checkpoint import Checkpoints
from nni_compress.models import lenet300
from nni_compress.support import files
from tests.experiment.support import result_in, start
from tests.support import TORCHRUN, run_python

EVERYTHING = """
model: {name: convnet, args: {width: 8}}
data: {name: digits, batch_size: 32, shift: 1, limit: {train: 128, validation: 32, test: 64}}
stages:
  - train: {epochs: 2, scheduler: OneCycleLR}
  - prune:
      pruner: slim
      penalty: 1e-3
      config_list: [{op_names: [bn1], sparsity: 0.25}]
      pretrain: {epochs: 2}
  - prune:
      pruner: agp
      pruning_algorithm: apoz
      statistics_batch_num: 6
      config_list: [{op_names: [conv2], final_sparsity: 0.5, end_epoch: 2}]
      train: {epochs: 3, scheduler: {name: MultiStepLR, milestones: [2]}}
  - shrink
  - prune:
      pruner: agp
      regrow: true
      config_list: [{op_names: [fc], final_sparsity: 0.5, end_step: 7, frequency: 3}]
      train: {epochs: 2, distill: true, precision: fp16}
  - prune:
      pruner: lottery
      pruning_algorithm: wanda
      calibration: 2
      config_list: [{op_names: [conv3], sparsity: 0.6, prune_iterations: 2}]
      train: {epochs: 2, scheduler: CosineAnnealingLR}
  - recover: {calibration: 2, steps: 2}
  - train: {epochs: 2, distill: true}
  - qat: {config_list: {op_types: [default], quant_bits: 4}, train: {epochs: 2}}
"""


@pytest.fixture
def everything(tmp_path):
    (tmp_path / "all.yaml").write_text(EVERYTHING)
    return tmp_path / "all.yaml"


def outcome(path):
    return result_in(path), safe_open(path / "model.safetensors", "pt").metadata()["sha256"]


def test_a_run_that_is_interrupted_at_every_checkpoint_ends_the_same(
    cli, everything, tmp_path, monkeypatch
):
    assert cli("run", everything, "--out", "whole")[0] == 0
    save = Checkpoints.save

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    stops = 0
    while (ended := cli("run", everything, "--resume"))[0]:
        assert "interrupted; add --resume" in ended[2]
        stops += 1
    assert stops == 32
    assert outcome(tmp_path / "runs/all") == outcome(tmp_path / "whole")
    assert not (tmp_path / "runs/all/checkpoint").exists()
    assert "test accuracy" in cli("run", everything, "--resume")[1]


@pytest.mark.slow
def test_ten_kills_at_random_moments(everything, tmp_path):
    def run(out):
        return start(
            "run", everything, "data.limit.train=1200", "--out", tmp_path / out, "--resume"
        )

    whole = run("whole")
    whole.stdout.readline()
    began = time.monotonic()
    assert whole.communicate()[1] == ""
    seconds, moments = time.monotonic() - began, random.Random(0)
    for _ in range(10):
        (process := run("killed")).stdout.readline()
        time.sleep(moments.uniform(0, seconds / 8))
        process.kill()
        assert process.communicate()[1] == ""
    assert not (tmp_path / "killed/result.json").exists()
    assert run("killed").communicate()[1] == ""
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_good_checkpoint(cli, everything, tmp_path, monkeypatch):
    arguments = ["run", everything, "stages=[train: {epochs: 3}]", "--resume", "--out"]
    assert cli(*arguments, "whole")[0] == 0
    save, limits = Checkpoints.save, resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_and_fill(*args):
        try:
            save(*args)
        except OSError:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            raise
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_fill)
        code, _, errors = cli(*arguments, "full")
    assert (code, errors.count("\n")) == (1, 1)
    assert all(part in errors for part in (f"Errno {errno.EFBIG}", "state.pt", "--resume"))
    assert [path.name for path in (tmp_path / "full/checkpoint").iterdir()] == ["state.pt"]
    assert "after train epoch 1/3" in cli(*arguments, "full")[1]
    assert outcome(tmp_path / "full") == outcome(tmp_path / "whole")


@pytest.mark.filterwarnings("default:.*more data would help")
def test_a_stage_that_failed_can_be_mended_without_training_again(cli, everything):
    def run(epochs, macs):
        stages = f"stages=[train: {{epochs: {epochs}}}, auto: {{macs: {macs}}}]"
        return cli("run", everything, stages, "--out", "out", "--resume")

    assert "can't be met" in run(1, 0.0001)[2]
    assert "another experiment" in run(2, 0.5)[2]
    code, output, _ = run(1, 0.5)
    assert (code, "train epoch" in output) == (0, False)
    assert run(1, 0.5)[0] == 0


def test_a_run_never_takes_anothers_folder(cli, everything, tmp_path):
    quick = ["run", everything, "stages=[]", "--out"]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.safetensors").write_text("precious")
    assert cli(*quick, "mine")[0] == cli(*quick, "mine", "--resume")[0] == 2
    assert (tmp_path / "mine/model.safetensors").read_text() == "precious"
    assert cli(*quick, "out")[0] == 0
    assert "another experiment" in cli(*quick, "out", "--resume", "seed=1")[2]
    with files.exclusive(tmp_path / "out"):
        assert "another process" in cli(*quick, "out", "--resume")[2]


PARALLEL = """
model: {name: lenet300}
data: {name: digits, batch_size: 64, limit: {train: 512}}
stages:
  - train: {epochs: 2, optimizer: {name: SGD, lr: 0.3}, scheduler: OneCycleLR}
  - prune:
      pruner: agp
      pruning_algorithm: apoz
      config_list: [{op_types: [default], final_sparsity: 0.5, end_epoch: 2}]
      train: {epochs: 3, optimizer: {name: SGD, lr: 0.1}}
  - shrink
  - prune: {pruner: taylorfo, calibration: 3, config_list: [{op_names: [fc2], sparsity: 0.2}]}
  - train: {epochs: 2, distill: true, optimizer: {name: SGD, lr: 0.1}}
"""


RUN_AND_LIST_THREADS = """
from pathlib import Path
from nni_compress.cli import main

assert main(["run", "two.yaml"]) == 0
print(*(file.read_text() for file in Path("/proc/self/task").glob("*/comm")))
"""


def test_torchrun_quantises_with_both_ranks_and_leaves_no_threads(tmp_path):
    (tmp_path / "two.yaml").write_text(PARALLEL.partition("  - prune")[0] + "  - quantize\n")
    (tmp_path / "run.py").write_text(RUN_AND_LIST_THREADS)
    output = run_python(*TORCHRUN, "run.py", cwd=tmp_path)
    assert output.count("rounded by") == 1
    assert "gloo" not in output
    (out,) = (tmp_path / "runs").iterdir()
    assert nc.load(lenet300((1, 8, 8), 10), out / "model.safetensors").fc2.weight.bits == 8


def test_torchrun_trains_one_model_and_writes_one_folder(tmp_path):
    (tmp_path / "two.yaml").write_text(PARALLEL)
    output = run_python(*TORCHRUN, "-m", "nni_compress", "run", "two.yaml", cwd=tmp_path)
    assert output.count("prune epoch 3/3") == output.count("test accuracy") == 1
    (out,) = (tmp_path / "runs").iterdir()
    assert len(list((out / "tensorboard").iterdir())) == 1
    assert json.loads((out / "result.json").read_text())["compressed"]["metric"] > 0.7
    model = nc.load(lenet300((1, 8, 8), 10), out / "model.safetensors")
    assert (model.fc2.weight.shape, torch.count_nonzero(model.fc2.bias)) == ((50, 150), 40)
