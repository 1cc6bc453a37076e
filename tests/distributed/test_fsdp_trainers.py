"""Both callbacks under FSDP2, against the same run in one process.

As a script under torchrun, it trains on shards, and saves what each run ends with.
"""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

from nni_compress.execution.sharding import full_tensor, is_sharded
from tests.integrations import trainers
from tests.integrations.trainers import LAYER
from tests.support import TORCHRUN, run_python, zeros

RECIPES = ["steps", "statistics"]


class Sharded(trainers.Classifier):
    def configure_model(self):
        if not is_sharded(self.net.classifier.weight):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def with_lightning(recipe, folder):
    """A whole run, and one that resumes from its middle."""
    for resume in (None, folder / "epoch=1.ckpt"):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        settings = {"strategy": strategy, "devices": 2, "model": Sharded()}
        settings["use_distributed_sampler"] = False  # it would shuffle
        yield trainers.with_lightning(recipe, folder, saves=not resume, resume=resume, **settings)


def with_transformers(recipe, folder):
    """The trainer can't resume a model that is sharded this way, so there is one run."""
    model = transformers.BertForSequenceClassification.from_pretrained(
        folder.parent / "bert", distributed_config=DistributedConfig(fsdp_size=2)
    )
    settings = {"save_steps": 6, "save_only_model": True, "eval_strategy": "epoch"}
    settings["average_tokens_across_devices"] = False  # it would double this model's loss
    yield trainers.with_transformers(recipe, folder, model=model, batch_size=2, **settings)


def pruned(model, callback):
    """The pruned layer's weight and mask."""
    masks = callback.pruner.masks
    (name,) = (name for name in masks if name.endswith(f"{LAYER}.weight"))
    return model.get_parameter(name).detach(), masks[name]


@pytest.mark.parametrize("name", trainers.RUNS)
def test_two_shards_end_as_one_process_does(name, tmp_path):
    trainers.bert().save_pretrained(tmp_path / "bert")
    run_python(*TORCHRUN, "-m", "tests.distributed.test_fsdp_trainers", name, tmp_path)
    for recipe, cut in zip(RECIPES, [128, 80], strict=True):
        expected = pruned(*trainers.RUNS[name](recipe, tmp_path / "alone", saves=False))
        for index in range(2 if name == "lightning" else 1):
            weight, mask = torch.load(tmp_path / f"{recipe}-{index}.pt")
            torch.testing.assert_close((weight, mask), expected, atol=1e-4, rtol=0)
            assert zeros(weight) == cut
        if name == "transformers":
            last = tmp_path / recipe / "checkpoint-12"
            plain = transformers.BertForSequenceClassification.from_pretrained(last)
            assert torch.equal(plain.get_submodule(LAYER).weight, weight)
            assert torch.equal(torch.load(last / "pruner.pt")["masks"][f"{LAYER}.weight"], mask)


if __name__ == "__main__":
    run, folder = globals()[f"with_{sys.argv[1]}"], Path(sys.argv[2])
    for recipe in RECIPES:
        for index, ended in enumerate(run(recipe, folder / recipe)):
            shards = pruned(*ended)
            assert all(map(is_sharded, shards))
            whole = [full_tensor(shard) for shard in shards]
            if torch.distributed.get_rank() == 0:
                torch.save(whole, folder / f"{recipe}-{index}.pt")
