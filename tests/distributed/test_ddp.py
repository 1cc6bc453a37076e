import io

import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import nni_compress as nc
from tests.distributed.workers import HIDDEN, data, network
from tests.support import assert_same, cross_entropy, sgd, snapshot, train, zeros

HALF = [HIDDEN | {"sparsity": 0.5}]
GRADUAL = [HIDDEN | {"final_sparsity": 0.6, "end_epoch": 3}]


def wrapped(model, rank):
    return model if rank is None else DistributedDataParallel(model)


def gradual(rank, masker):
    """Each rank draws other weights, and the pruner is made before DDP makes them equal."""
    model = network(seed=rank or 0)
    optimizer = sgd(model)
    pruner = nc.AGPPruner(model, GRADUAL, optimizer, masker, statistics_batch_num=2)
    parallel = wrapped(pruner.compress(), rank)
    for epoch in range(3):
        pruner.update_epoch(epoch)
        train(parallel, optimizer, data(rank))
    sums = {name: s.state_dict() for name, s in pruner.wrapper("fc2").statistics.items()}
    return pruner.masks, snapshot(model), sums


@pytest.mark.parametrize("masker", ["taylorfo", "apoz", "level", "wanda"])
def test_two_ranks_with_half_the_data_choose_as_one_process_does(two_ranks, masker):
    alone, (first, second) = gradual(None, masker), two_ranks(gradual, masker)
    assert zeros(alone[0]["fc1.weight"]) >= 60
    assert_same(first, second)
    torch.testing.assert_close(first, alone)


def calibrated(rank, masker, split):
    model, batches = network(), data(count=6)
    share = {None: batches, 0: batches[:split], 1: batches[split:]}[rank]
    pruner = nc.OneshotPruner(wrapped(model, rank), HALF, masker, dummy_input=batches[0][0])
    pruner.compress(share, loss=cross_entropy)
    return pruner.masks, snapshot(model)


@pytest.mark.parametrize("split", [0, 5])
@pytest.mark.parametrize("masker", ["taylorfo", "apoz", "refit", "refit_filter"])
def test_uneven_calibration_adds_up(two_ranks, masker, split):
    first, second = two_ranks(calibrated, masker, split)
    assert_same(first, second)
    torch.testing.assert_close(first, calibrated(None, masker, split))


class Unseeded(nc.WeightMasker):
    def score(self, wrapper):
        return torch.rand(wrapper.weight.shape)


def by_chance(rank, group):
    pruner = nc.OneshotPruner(network(seed=rank), HALF, Unseeded, process_group=group)
    pruner.compress()
    return pruner.masks["fc1.weight"]


def test_rank_0_decides_unless_each_is_told_to_go_alone(two_ranks):
    shared, own = two_ranks(by_chance, None), two_ranks(by_chance, False)
    assert_same(shared, [own[0], own[0]])
    assert not own[0].equal(own[1])


def uneven(rank, masker):
    model = network()
    optimizer, parallel = sgd(model), DistributedDataParallel(model)
    config = [HIDDEN | {"final_sparsity": 0.6, "end_step": 5, "frequency": 2}]
    pruner = nc.AGPPruner(parallel, config, optimizer, masker)
    pruner.compress()
    with Join([parallel, pruner.joinable()]):
        train(parallel, optimizer, data(rank, count=8 if rank else 1))
    return pruner.masks, snapshot(model), pruner.step


@pytest.mark.parametrize("masker", ["level", "taylorfo", "apoz"])
def test_a_rank_that_runs_out_of_batches_keeps_in_step(two_ranks, masker):
    first, second = two_ranks(uneven, masker)
    assert_same(first, second)
    assert first[2] == 8
    assert zeros(first[1]["fc1.weight"]) == 72


def lottery(rank):
    model = network(seed=rank)
    optimizer = sgd(model)
    config = [HIDDEN | {"sparsity": 0.5, "prune_iterations": 1}]
    pruner, parallel = nc.LotteryTicketPruner(model, config, optimizer), wrapped(model, rank)
    for _ in pruner.get_prune_iterations():
        pruner.prune_iteration_start()
        train(parallel, optimizer, data(rank))
    return snapshot(model)


def test_all_ranks_rewind_to_the_same_weights(two_ranks):
    assert_same(*two_ranks(lottery))


def resumed(rank, stop):
    """Both ranks go on from rank 0's state, taken while statistics are being collected."""
    model = network()
    optimizer, parallel = sgd(model), DistributedDataParallel(model)
    pruner = nc.ActivationAPoZRankFilterPruner(parallel, HALF, statistics_batch_num=3)
    pruner.compress()
    train(parallel, optimizer, data(rank)[:stop])
    file = io.BytesIO()
    if rank == 0:
        torch.save(pruner.state_dict(), file)
        assert pruner.report().layers
    torch.distributed.broadcast_object_list(files := [file.getvalue()])
    pruner.load_state_dict(torch.load(io.BytesIO(files[0]), weights_only=True))
    train(parallel, optimizer, data(rank)[stop:])
    return pruner.wrapper("fc1").statistics["activations"].state_dict()


def test_one_ranks_state_is_the_whole_state(two_ranks):
    assert_same(two_ranks(resumed, 2), two_ranks(resumed, 0))


def exported(rank, folder):
    pruner = nc.LevelPruner(DistributedDataParallel(network()), HALF)
    pruner.compress()
    pruner.export_model(folder / f"{rank}.pt")


def test_only_rank_0_writes(two_ranks, tmp_path):
    two_ranks(exported, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["0.pt"]
    network().load_state_dict(torch.load(tmp_path / "0.pt"))


def failing(rank):
    model = network()
    pruner = nc.ActivationAPoZRankFilterPruner(model, HALF)
    try:
        pruner.compress([torch.zeros(2, 8 + rank).double()])
    except RuntimeError as error:
        return str(error), zeros(model.fc1.weight)


def test_a_failure_on_one_rank_reaches_the_other(two_ranks):
    first, second = two_ranks(failing)
    assert first == (f"rank 1 failed with RuntimeError: {second[0]}", 0)


def test_a_wrong_process_group():
    with pytest.raises(nc.ConfigError, match="process_group is True"):
        nc.LevelPruner(network(), HALF, process_group=True)


def with_simulated_rounding(rank):
    optimizer = sgd(model := network())
    quantizer = nc.QATQuantizer(model, [HIDDEN | {"quant_bits": 4}], optimizer)
    train(wrapped(quantizer.compress(), rank), optimizer, data(rank))
    return snapshot(model), quantizer.state_dict()["layers"]


def test_two_ranks_learn_the_ranges_of_one_process(two_ranks):
    first, second = two_ranks(with_simulated_rounding)
    assert_same(first, second)
    assert first[1]["fc2.weight"]["learned"]["input"]["value"] != 0
    torch.testing.assert_close(first, with_simulated_rounding(None), atol=1e-4, rtol=1e-3)
