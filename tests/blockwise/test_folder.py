"""A folder of blocks belongs to one run, and to one process at a time."""

import resource
import signal

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.blockwise.folder import BlockFolder
from nni_compress.rounders import NearestRounder
from tests.support import assert_same

BATCHES = list(torch.rand(4, 256, 32, generator=torch.Generator().manual_seed(0)))


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3)))


def run(folder, model=None, **options):
    model = stack() if model is None else model
    return nc.quantize(model, BATCHES[0], BATCHES, activations="static", folder=folder, **options)


class Clipping(NearestRounder):
    def __init__(self, limit):
        self.limit = limit

    def round(self, weight, grid, layer):
        return super().round(weight.clamp(-self.limit, self.limit), grid, layer)


def clipping_class(limit):
    class Own(NearestRounder):
        def round(self, weight, grid, layer):
            return Clipping(limit).round(weight, grid, layer)

    return Own


@pytest.mark.parametrize(
    ("key", "make", "cause"),
    [
        ("algorithm", Clipping, "rounder"),
        ("algorithm", clipping_class, "rounder"),
        ("forward", lambda factor: lambda model, x: model(factor * x), "forward"),
    ],
)
def test_other_arguments_or_code_under_the_same_name_are_refused(tmp_path, key, make, cause):
    first, again = (run(tmp_path, **{key: make(1)}).model for _ in range(2))
    assert_same(again.state_dict(), first.state_dict())
    with pytest.raises(nc.ConfigError, match=f"differs in '{cause}'"):
        run(tmp_path, **{key: make(2)})


def test_a_weight_that_the_example_does_not_show_makes_another_model(tmp_path):
    model = stack()
    model[0][0].weight.data[5], model[0][0].bias.data[5] = 0, 0
    run(tmp_path, model)
    model[1][0].weight.data[:, 5] += 1
    with pytest.raises(nc.ConfigError, match="differs in 'model'"):
        run(tmp_path, model)


def test_a_second_run_is_refused_while_the_first_lasts(tmp_path, monkeypatch):
    write, refusals = BlockFolder.write_block, []

    def write_and_start_another(*args):
        write(*args)
        with pytest.raises(nc.ConfigError, match="another process is running") as caught:
            run(tmp_path)
        refusals.append(caught)

    monkeypatch.setattr(BlockFolder, "write_block", write_and_start_another)
    run(tmp_path)
    assert len(refusals) == 3


def test_a_block_of_another_run_is_refused(tmp_path):
    run(tmp_path / "a"), run(tmp_path / "b", algorithm="nearest")
    (tmp_path / "b/block-0001.safetensors").replace(tmp_path / "a/block-0001.safetensors")
    with pytest.raises(nc.ConfigError, match="block-0001.*replaced"):
        run(tmp_path / "a")


def test_a_full_disk_is_an_os_error_and_the_run_resumes(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, usual[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            run(tmp_path / "full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        signal.signal(signal.SIGXFSZ, handler)
    assert_same(*(run(tmp_path / name).model.state_dict() for name in ("full", "other")))
