"""A refit never does worse on new samples than the plain method, however poor its data is."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import nni_compress as nc
from tests.quantizers.support import error
from tests.support import fc, named
from tests.surgery.support import Net

pytestmark = pytest.mark.filterwarnings("ignore:.*(badly damaged|calibration gave it only)")
WIDTH = 96


def gated(count):
    return nn.functional.silu(torch.randn(count, WIDTH)) * torch.randn(count, WIDTH)


def with_a_sentinel():
    (x := gated(512))[300, 5] = -9999
    return x


# Each is a poor sample of what `gated` gives.
POOR_DATA = {
    "nearly silent inputs": lambda: gated(512) * torch.tensor([1, 1e-4, 1e-2]).repeat(WIDTH // 3),
    "a sentinel": with_a_sentinel,
    "one row": lambda: gated(1),
    "fewer rows than inputs": lambda: gated(24),
}


def two_layers():
    return named(first=nn.Linear(WIDTH, WIDTH), fc=nn.Linear(WIDTH, 48)).requires_grad_(False)


@pytest.mark.parametrize("data", POOR_DATA)
@pytest.mark.parametrize("bits", [8, 4])
def test_default_quantisation_is_no_worse_than_without_data(data, bits):
    model, batches, fresh = two_layers(), POOR_DATA[data]().split(64), gated(2048)
    ours, plain = (nc.quantize(model, fresh[:8], each, bits=bits).model for each in (batches, None))
    assert error(ours(fresh), model(fresh)) < 1.2 * error(plain(fresh), model(fresh))


@pytest.mark.parametrize("data", POOR_DATA)
@pytest.mark.parametrize("masker", ["refit", "sparsegpt"])
def test_a_refit_is_no_worse_than_its_mask_alone(data, masker):
    dense, fresh = named(fc=nn.Linear(WIDTH, 48)).requires_grad_(False), gated(2048)
    refitted, masked = copy.deepcopy(dense), copy.deepcopy(dense)
    nc.OneshotPruner(refitted, fc(0.5), masker).compress(POOR_DATA[data]().split(64))
    masked.fc.weight *= refitted.fc.weight != 0
    assert error(refitted(fresh), dense(fresh)) < 1.2 * error(masked(fresh), dense(fresh))


@pytest.mark.parametrize("algorithm", ["gptq", "refit"])
def test_an_expert_that_one_row_reached_is_no_worse_than_the_nearest(algorithm):
    def forward(m, x):
        is_rare, y = x[:, 0] > 0, x.new_zeros(len(x), 48)
        y[is_rare], y[~is_rare] = m.rare(x[is_rare]), m.usual(x[~is_rare])
        return y

    model = Net(forward, **{name: nn.Linear(WIDTH, 48, False) for name in ("rare", "usual")})
    x, fresh = gated(512), gated(512)
    x[:, 0], x[7, 0], fresh[:, 0] = -1, 1, 1
    ours, plain = (
        nc.quantize(model, x, [x], algorithm=each, activations=None).model(fresh)
        for each in (algorithm, "nearest")
    )
    assert error(ours, model(fresh).detach()) < 1.1 * error(plain, model(fresh).detach())


def test_data_that_harms_the_whole_model_is_not_used():
    model, fresh = two_layers(), gated(512)
    batches = (gated(4) + gated(512).view(128, 4, WIDTH) / 3).flatten(0, 1).mul(30).split(64)
    result = nc.quantize(model, fresh, batches, bits=4, validation=[fresh])
    assert "The calibration data wasn't used" in str(result.report)
    assert result.model(fresh).equal(nc.quantize(model, fresh, bits=4).model(fresh))


CALLS = {
    "quantize": lambda model, x: nc.quantize(model, x, [x]),
    "refit": lambda model, x: nc.OneshotPruner(model, fc(0.5), "refit").compress([x]),
    "sparsegpt": lambda model, x: nc.OneshotPruner(model, fc(0.5), "sparsegpt").compress([x]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_memory_follows_the_weights_of_a_long_kernel(call):
    """Its weight has 3 MB, and its Hessians would have 2.4 GB."""
    model, x = named(fc=nn.Conv1d(768, 128, 128, padding=64, groups=16)), torch.randn(2, 768, 20)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call(model, x)
    assert max(event.self_cpu_memory_usage for event in recorded.events()) < 100e6
