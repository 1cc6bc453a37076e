import copy

import pytest
import torch

import nni_compress as nc
from tests.support import (
    assert_same,
    batches,
    dead_filters,
    fc,
    linear,
    mlp,
    sgd,
    snapshot,
    train,
    zeros,
)


def zeros_by_epoch(epochs, masker="level", arguments=None, **keys):
    model = linear(torch.randn(20, 5))
    pruner = nc.AGPPruner(model, fc(**keys), None, masker, **(arguments or {}))
    pruner.compress()
    return [pruner.update_epoch(epoch) or zeros(model.fc.weight) for epoch in epochs]


@pytest.mark.parametrize(
    ("keys", "epochs", "expected"),
    [
        ({"end_epoch": 3}, range(5), [0, 70, 80, 80, 80]),
        ({"end_epoch": 1}, range(3), [80, 80, 80]),
        ({"start_epoch": 1, "end_epoch": 4, "frequency": 9}, range(3), [0, 80, 80]),
        ({"end_epoch": 5, "frequency": 2}, [1, 3, 7, 0], [0, 70, 80, 80]),
        ({"initial_sparsity": 0.4, "start_epoch": 1, "end_epoch": 4}, range(4), [0, 40, 75, 80]),
    ],
)
def test_the_cubic_schedule(keys, epochs, expected):
    assert zeros_by_epoch(epochs, final_sparsity=0.8, **keys) == expected


@pytest.mark.parametrize("regrow", [False, True])
def test_fpgm_at_a_constant_sparsity_stays_there(regrow):
    keys = {"initial_sparsity": 0.25, "final_sparsity": 0.25, "end_epoch": 5}
    assert zeros_by_epoch(range(5), "fpgm", {"regrow": regrow}, **keys) == [25] * 5


def test_an_own_schedule_keeps_to_the_grid_and_the_ceiling():
    arguments = {"schedule": lambda epoch: epoch / 10}
    keys = {"start_epoch": 1, "frequency": 2, "final_sparsity": 0.4}
    assert zeros_by_epoch(range(6), "level", arguments, **keys) == [0, 10, 10, 30, 30, 40]
    with pytest.raises(nc.ConfigError, match=r"schedule\(0\) is 50.*did you mean 0.5"):
        zeros_by_epoch([], "level", {"schedule": lambda _: 50})


def test_steps_count_once_and_only_for_this_model():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = linear(torch.randn(20, 5))
    other, optimizer = sgd(mlp()), Nested(model.parameters())
    nc.AGPPruner(model, fc(final_sparsity=0.8, start_step=1, end_step=4), optimizer).compress()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    counts = []
    for _ in range(4):
        other.step()
        optimizer.step()
        counts.append(zeros(model.fc.weight))
    assert counts == [0, 70, 80, 80]


@pytest.mark.parametrize("end", ["export", "finalize", "function"])
def test_ending_early_warns_with_the_sparsity_reached(end, tmp_path):
    model = linear(torch.randn(20, 5))
    pruner = nc.AGPPruner(model, fc(final_sparsity=0.8, end_epoch=3), None)
    pruner.compress()
    pruner.update_epoch(1)
    ends = {
        "export": lambda: pruner.export_model(tmp_path / "model.pt"),
        "finalize": pruner.finalize,
        "function": lambda: nc.finalize(model),
    }
    with pytest.warns(UserWarning, match="goes on to 80.0%.*reached is 70.0%"):
        ends[end]()


def test_calls_out_of_order_are_explained():
    pruner = nc.AGPPruner(linear([[1, 2]]), fc(final_sparsity=0.5, end_epoch=1), None)
    with pytest.raises(RuntimeError, match="before update_epoch"):
        pruner.update_epoch(0)
    pruner.compress()
    pruner.finalize()
    with pytest.raises(RuntimeError, match="was finalized"):
        pruner.update_epoch(1)


@pytest.mark.parametrize("masker", ["taylorfo", "apoz"])
def test_each_cut_uses_the_statistics_of_its_own_epoch(masker):
    model, order = linear(torch.eye(12)), torch.randperm(12).tolist()[:10]
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    pruner = nc.AGPPruner(model, fc(), optimizer, masker, schedule=lambda epoch: (epoch + 1) / 12)
    pruner.compress()
    for epoch, idle in enumerate(order):
        pruner.update_epoch(epoch)
        inputs = torch.ones(1, 12)
        # Earlier epochs would speak for the filter that is idle now, and against all others.
        inputs[0, order[epoch + 1 : epoch + 2]] = 100
        inputs[0, idle] = 0
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()
        assert dead_filters(model.fc.weight) == sorted(order[: epoch + 1])


@pytest.mark.parametrize(("regrow", "expected"), [(False, [0, 2]), (True, [10, 0])])
def test_a_weight_comes_back_only_with_regrow(regrow, expected):
    model = linear([[1, 2]])
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    config = fc(initial_sparsity=0.5, final_sparsity=0.5, end_epoch=2)
    pruner = nc.AGPPruner(model, config, optimizer, regrow=regrow)
    pruner.compress()
    for epoch, push in enumerate([[10.0, 0.0], [0.0, 10.0 * regrow]]):
        pruner.update_epoch(epoch)
        optimizer.zero_grad()
        (-model(torch.tensor(push))).backward()
        optimizer.step()
    assert model.fc.weight.tolist() == [expected]


def test_an_export_during_regrowth_is_masked_and_leaves_the_model_alone(tmp_path):
    model = linear(torch.randn(4, 8))
    config = fc(initial_sparsity=0.5, final_sparsity=0.75, end_epoch=5)
    pruner = nc.AGPPruner(model, config, None, regrow=True)
    train(pruner.compress(), sgd(model), batches())
    with pytest.warns(UserWarning, match="unfinished"):
        pruner.export_model(tmp_path / "model.pt")
    assert zeros(torch.load(tmp_path / "model.pt")["fc.weight"]) == 16
    assert zeros(model.fc.weight) == 0


class TestLottery:
    config = ({"op_types": ["Linear"], "sparsity": 0.875, "prune_iterations": 3},)

    def test_cuts_by_the_trained_weights_and_rewinds_everything(self):
        model = mlp()
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
        start, schedule = snapshot(model), copy.deepcopy(scheduler.state_dict())
        pruner = nc.LotteryTicketPruner(model, self.config, optimizer, scheduler)
        pruner.compress()
        for index in pruner.get_prune_iterations():
            trained = model.fc1.weight.detach().abs()
            pruner.prune_iteration_start()
            kept = pruner.masks["fc1.weight"]
            assert int(kept.sum()) == 128 >> index
            assert index == 0 or trained[kept].min() > trained[~kept].max()
            assert_same(model.fc1.weight.detach(), start["fc1.weight"] * kept)
            assert_same(model.fc1.bias.detach(), start["fc1.bias"])
            assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 0.1)
            assert scheduler.state_dict() == schedule
            train(model, optimizer, batches())
            scheduler.step()
        assert index == 3
        with pytest.raises(RuntimeError, match="all 4 rounds"):
            pruner.prune_iteration_start()

    def test_can_keep_the_trained_weights(self):
        model = mlp()
        pruner = nc.LotteryTicketPruner(model, self.config, reset_weights=False)
        pruner.prune_iteration_start()
        train(model, sgd(model), batches())
        trained = model.fc1.weight.detach().clone()
        pruner.prune_iteration_start()
        assert_same(model.fc1.weight.detach(), trained * pruner.masks["fc1.weight"])

    def test_all_entries_have_the_same_rounds(self):
        config = [*self.config, {"op_names": ["fc2"], "sparsity": 0.5, "prune_iterations": 2}]
        with pytest.raises(nc.ConfigError, match=r"config_list\[1\].*make them equal"):
            nc.LotteryTicketPruner(mlp(), config)
