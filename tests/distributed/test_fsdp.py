import weakref

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune

import nni_compress as nc
from nni_compress.execution.sharding import full_tensor
from tests.distributed.test_ddp import HALF, Unseeded
from tests.distributed.workers import HIDDEN, data, network
from tests.support import assert_same, cross_entropy, traces_of_pruning, train, zeros

CASES = {
    "level": ("level", {}, {}),
    "global": ("level", {}, {"global_sort": True}),
    "blocks": ("level", {"block_shape": [2, 2]}, {"global_sort": True}),
    "regrow": ("level", {}, {"regrow": True}),
    "l1": ("l1", {}, {"global_sort": True}),
    "fpgm": ("fpgm", {}, {}),
    "taylorfo": ("taylorfo", {}, {}),
    "apoz": ("apoz", {}, {}),
    "refit": ("refit", {}, {}),
    "torch": (prune.L1Unstructured, {}, {}),
}


def shard(model, rank):
    """`fc2` belongs to the root, which stays gathered after a pass without backward."""
    if rank is not None:
        fully_shard(model.fc1)
        fully_shard(model)
    return model


def gathered(tensors):
    return {name: full_tensor(tensor.detach()).clone() for name, tensor in tensors.items()}


def gradual(rank, case, shards_first):
    masker, keys, arguments = CASES[case]
    model = shard(network(), rank if shards_first else None)
    config = [HIDDEN | keys | {"initial_sparsity": 0.2, "final_sparsity": 0.6, "end_epoch": 3}]
    pruner = nc.AGPPruner(model, config, None, masker, **arguments)
    shard(pruner.compress(), None if shards_first else rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(3):
        pruner.update_epoch(epoch)
        train(model, optimizer, data(rank))
        with torch.no_grad():
            model(data(rank)[0][0])
    masks = pruner.masks
    if rank is not None:
        assert masks["fc1.weight"].to_local().shape == (8 - rank, 8)
    sparsity = pruner.report().sparsity
    assert not [trace for trace in traces_of_pruning(pruner.finalize()) if "prun" in trace[1]]
    return gathered(masks), gathered(model.state_dict()), sparsity


@pytest.mark.parametrize("shards_first", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_two_shards_get_the_masks_of_one_process(two_ranks, case, shards_first):
    alone, (first, _) = gradual(None, case, True), two_ranks(gradual, case, shards_first)
    torch.testing.assert_close(first, alone)
    assert first[2] > 0.5
    if case == "level":
        assert zeros(first[1]["fc1.weight"]) == 72


def peak_gathered(rank, global_sort):
    """The most weights and mask entries that are whole at once, in layers."""
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(12)))
    alive, peak = weakref.WeakSet(), 0

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            nonlocal peak
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not isinstance(result, DTensor):
                if result.numel() >= 64 * 64 and not result.is_meta:
                    alive.add(result.untyped_storage())
                peak = max(peak, len(alive))
            return result

    config = [{"op_types": ["Linear"], "initial_sparsity": 0.3, "final_sparsity": 0.6}]
    config[0]["end_epoch"] = 2
    pruner = nc.AGPPruner(fully_shard(model), config, None, global_sort=global_sort)
    with Spy():
        pruner.compress()
        pruner.update_epoch(1)
    return peak, pruner.report().sparsity


@pytest.mark.parametrize("global_sort", [False, True])
def test_only_one_layers_tensors_are_whole_at_a_time(two_ranks, global_sort):
    (peak, sparsity), _ = two_ranks(peak_gathered, global_sort)
    assert 0 < peak < 10  # a layer's weight, scores, mask and temporaries; the model has 12
    assert sparsity == pytest.approx(0.6, abs=1e-3)


def exported(rank, folder):
    model = shard(network(), rank)
    pruner = nc.OneshotPruner(model, HALF, Unseeded)
    torch.manual_seed(rank)
    pruner.compress()
    pruner.export_model(folder / f"model{rank}.pt", folder / f"masks{rank}.pt")
    state = pruner.state_dict()
    other = nc.OneshotPruner(shard(network(), rank), HALF, Unseeded)
    other.load_state_dict(state)
    assert_same(gathered(other.model.state_dict()), gathered(model.state_dict()))
    return state


def test_export_and_state_are_whole(two_ranks, tmp_path):
    state, _ = two_ranks(exported, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["masks0.pt", "model0.pt"]
    plain, twin = network(1), network()
    plain.load_state_dict(torch.load(tmp_path / "model0.pt"))
    assert zeros(plain.fc2.weight) == 67
    nc.OneshotPruner(twin, HALF, Unseeded).load_state_dict(state)
    assert_same(twin.state_dict(), plain.state_dict())
    masked = nc.apply_compression_results(network(), tmp_path / "masks0.pt")
    assert_same(masked.state_dict(), plain.state_dict())


def coupled(rank):
    model = network()
    pruner = nc.ActivationAPoZRankFilterPruner(model, HALF, dummy_input=data()[0][0])
    shard(model, rank)
    pruner.compress(data(rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    cross_entropy(model(data(rank)[0][0]), data(rank)[0]).backward()
    norm = full_tensor(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()
    return gathered(model.state_dict()), norm


def test_coupled_channels_traced_before_sharding_and_clipping(two_ranks):
    torch.testing.assert_close(two_ranks(coupled)[0], coupled(None))


def refusals(rank, folder):
    model, batches = shard(network(), rank), data(rank)
    rounds = [HALF[0] | {"prune_iterations": 1}]
    attempts = [
        lambda: nc.L1FilterPruner(model, HALF, dummy_input=batches[0][0]),
        lambda: nc.LotteryTicketPruner(model, rounds),
        lambda: nc.LevelPruner(model, HALF, process_group=False),
        lambda: nc.OneshotPruner(model, HALF, "refit").compress(batches),
        lambda: nc.OneshotPruner(model, HALF, "taylorfo").compress(batches, loss=cross_entropy),
        lambda: nc.OneshotPruner(model, HALF, "apoz").compress(batches[rank:]),
        lambda: nc.shrink(model, batches[0][0]),
        lambda: nc.save(model, folder / "model.safetensors"),
    ]
    for attempt in attempts:
        with pytest.raises(nc.ConfigError, match="shard"):
            attempt()
    return zeros(full_tensor(model.fc1.weight.detach()))


def test_what_cannot_work_sharded_refuses(two_ranks, tmp_path):
    assert two_ranks(refusals, tmp_path) == [0, 0]


def test_flat_sharding_is_refused():
    model = network()
    model.fc1.weight.ds_id = 0  # as ZeRO-3 marks its parameters
    with pytest.raises(nc.ConfigError, match="DeepSpeed.*FSDP2"):
        nc.LevelPruner(model, HALF)
