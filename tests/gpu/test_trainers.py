import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import nni_compress as nc
from nni_compress.cli import main
from nni_compress.execution.batches import to_device
from nni_compress.execution.sharding import full_tensor
from nni_compress.experiment.checkpoint import Checkpoints
from tests.distributed.workers import HIDDEN, data, network
from tests.experiment import test_resume
from tests.integrations.trainers import RECIPES, RUNS, outcome
from tests.support import assert_same, train, zeros

ON_THE_GPU = {
    "lightning": ({"accelerator": "gpu", "devices": 1, "precision": "bf16-mixed"}, "step=6.ckpt"),
    "transformers": ({"use_cpu": False, "bf16": True}, "checkpoint-4"),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", RUNS)
def test_a_trainer_resumes_to_the_same_end(name, recipe, tmp_path):
    settings, stop = ON_THE_GPU[name]
    expected = outcome(*RUNS[name](recipe, tmp_path, **settings))
    assert min(zeros(mask) for mask in expected[1].values()) >= 10
    resumed = RUNS[name](recipe, tmp_path, saves=False, resume=tmp_path / stop, **settings)
    assert_same(outcome(*resumed), expected)


def test_an_experiment_resumes_to_the_same_end(tmp_path, monkeypatch):
    def run(out):
        return main(["run", str(tmp_path / "all.yaml"), "--resume", "--out", str(tmp_path / out)])

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    save = Checkpoints.save
    (tmp_path / "all.yaml").write_text(test_resume.EVERYTHING)
    assert run("whole") == 0
    monkeypatch.setattr(Checkpoints, "save", save_and_stop)
    assert [run("broken") for _ in range(30)] == [1] * 29 + [0]
    assert test_resume.outcome(tmp_path / "broken") == test_resume.outcome(tmp_path / "whole")
    versions = json.loads((tmp_path / "whole/result.json").read_text())["versions"]
    assert torch.cuda.get_device_name() in versions["machine"]


@pytest.fixture
def nccl(tmp_path):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize("masker", ["level", "taylorfo", "apoz"])
@pytest.mark.parametrize("wrap", [fully_shard, torch.nn.parallel.DistributedDataParallel])
def test_a_wrapped_model_is_pruned_as_a_plain_one(wrap, masker):
    def pruned(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        config = [HIDDEN | {"final_sparsity": 0.6, "end_step": 3}]
        pruner = nc.AGPPruner(model, config, optimizer, masker)
        train(pruner.compress(), optimizer, to_device(data(count=6), "cuda"))
        return {name: full_tensor(mask) for name, mask in pruner.masks.items()}

    expected = pruned(network().cuda())
    assert zeros(expected["fc1.weight"]) == 72
    assert_same(pruned(wrap(network().cuda())), expected)
