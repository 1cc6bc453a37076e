import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import nni_compress as nc
from nni_compress.execution.batches import to_device
from nni_compress.maskers.registry import MASKERS
from tests import zoo
from tests.gpu.support import CPU, GPU
from tests.support import (
    CONVS,
    assert_same,
    cnn,
    cross_entropy,
    dead_filters,
    default,
    images,
    mlp,
    named,
    train,
    zeros,
)

BUILT_IN = [name for name, kind in MASKERS.items() if kind.__module__.startswith("nni_compress")]


def masks_on(device, model, config, masker, batches=None, **arguments):
    pruner = nc.OneshotPruner(copy.deepcopy(model).to(device), config, masker, **arguments)
    pruner.compress(batches, loss=cross_entropy)
    assert {mask.device.type for mask in pruner.masks.values()} == {device.type}
    return to_device(pruner.masks, CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("global_sort", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {"sparsity": 0.7},
        {"pattern": "2:4"},
        {"pattern": "3:32"},
        {"sparsity": 0.5, "block_shape": [4, 8]},
        {"sparsity": 0.5, "block_shape": [2, 2], "zeros_per_block": 3},
    ],
    ids=str,
)
def test_large_tensors_with_ties_get_the_cpus_masks(keys, global_sort, dtype):
    model = named(a=nn.Linear(1024, 700), b=nn.Linear(64, 90))
    for parameter in model.parameters():  # their sums are exact in float32, and not in TF32
        parameter.detach().copy_(torch.randint_like(parameter, -4000, 4000))
    config = [{"op_types": ["Linear"], **keys}]
    on_cpu, on_gpu = (
        masks_on(device, model.to(dtype), config, "level", global_sort=global_sort)
        for device in (CPU, GPU)
    )
    assert_same(on_gpu, on_cpu)


@pytest.mark.parametrize("masker", [*BUILT_IN, prune.L1Unstructured])
def test_each_masker_cuts_what_it_cuts_on_the_cpu(masker):
    model, batches = cnn().double(), [(x.double(), y) for x, y in images(20)]
    zoo.enliven(model, batches[0][0])
    config = [{"op_names": ["bn1" if masker == "slim" else "conv1"], "sparsity": 0.5}]
    on_cpu, on_gpu = (
        masks_on(device, model, config, masker, batches, dummy_input=batches[0][0])
        for device in (CPU, GPU)
    )
    assert_same(on_gpu, on_cpu)


@pytest.mark.parametrize("masker", ["sparsegpt", "refit", "refit_filter"])
def test_a_refit_is_as_good_as_on_the_cpu(masker):
    dense = named(a=nn.Linear(256, 512), b=nn.Linear(512, 256), c=nn.Linear(256, 8))
    mixing = torch.randn(256, 256) * torch.logspace(0, -3, 256)[:, None]
    *batches, unseen = (torch.randn(4608, 256) @ mixing + 3).split(512)
    errors = []
    for device in (CPU, GPU):
        model, config = copy.deepcopy(dense).to(device), [{"op_names": ["a"], "sparsity": 0.7}]
        nc.OneshotPruner(model, config, masker, dummy_input=unseen).compress(batches)
        errors.append(F.mse_loss(model.cpu()(unseen), dense(unseen)).item())
    assert errors[1] < 1.2 * errors[0]


def test_paused_passes_stay_on_the_callers_stream():
    def forward(model, batch):
        streams.add(torch.cuda.current_stream())
        return model(batch)

    streams, pruner = set(), nc.OneshotPruner(mlp().to(GPU), default(0.5), "wanda")
    with torch.cuda.stream(own := torch.cuda.Stream()):
        pruner.compress([torch.randn(64, 8)], forward=forward)
    assert streams == {own}


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@pytest.mark.parametrize("masker", ["taylorfo", "apoz"])
def test_masks_hold_under_float16_and_steps_that_overflow_do_not_count(kind, masker):
    model = cnn().to(GPU, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
    config = [CONVS | {"final_sparsity": 0.5, "end_step": 4}]
    pruner = nc.AGPPruner(model, config, optimizer, masker, dummy_input=images()[0][0])
    pruner.compress()
    scaler, skipped = torch.amp.GradScaler(init_scale=2.0**24), 0
    for inputs, labels in to_device(images(20), GPU):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            scaler.scale(F.cross_entropy(model(inputs), labels)).backward()
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += scaler.get_scale() < scale
    assert 0 < skipped == 20 - pruner.step
    assert [len(dead_filters(conv.weight)) for conv in (model.conv1, model.conv2)] == [4, 8]


@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, CPU), (CPU, GPU)], ids=str)
@pytest.mark.parametrize("masker", ["apoz", "mean_activation", "taylorfo", "sparsegpt", "refit"])
def test_unfinished_statistics_load_on_either_device(masker, devices):
    def started(device):
        torch.manual_seed(0)
        model, config = cnn().to(device, torch.float64), [{"op_names": ["conv1"], "sparsity": 0.5}]
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        pruner = nc.OneshotPruner(model, config, masker, optimizer, statistics_batch_num=3)
        pruner.compress()
        return pruner, lambda data: train(model, optimizer, to_device(data, device))

    data = [(x.double(), y) for x, y in images()]
    (first, train_first), (second, train_second) = map(started, devices)
    train_first(data[:2])
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train_first(data[2:])
    train_second(data[2:])
    assert zeros(second.masks["conv1.weight"]) == 144
    assert_same(to_device(second.masks, CPU), to_device(first.masks, CPU))
    second.load_state_dict(first.state_dict())
    assert zeros(second.calc_mask(second.wrapper("conv1"))["weight_mask"]) == 144


@pytest.mark.parametrize("devices", [(CPU, GPU), (GPU, CPU)], ids=str)
def test_masks_follow_a_model_that_moves(devices, tmp_path):
    model = cnn().to(devices[0])
    pruner = nc.LevelPruner(model, default(0.75))
    pruner.compress().to(devices[1])
    train(model, torch.optim.Adam(model.parameters()), to_device(images(), devices[1]))
    assert pruner.report().sparsity == 0.75
    pruner.export_model(tmp_path / "model.pt", tmp_path / "masks.pt")
    for device in devices:
        other = nc.apply_compression_results(cnn().to(device), tmp_path / "masks.pt")
        assert zeros(other.fc.weight) == 48


def test_a_recurrent_layer_gives_gradients_in_eval_mode():
    """cuDNN's own doesn't."""
    model, tokens = zoo.Tagger().to(GPU), torch.randint(100, (4, 8, 7))
    dense, config = copy.deepcopy(model), [{"op_types": ["LSTM"], "sparsity": 0.5}]
    dense.lstm.flatten_parameters()
    pruner = nc.TaylorFOWeightFilterPruner(model, config, dummy_input=tokens[0])
    pruner.compress(list(tokens), loss=lambda outputs, _: outputs.square().mean())
    small = nc.shrink(model, tokens[0]).model
    assert small.lstm.hidden_size == 32
    inputs = tokens.flatten(0, 1).to(GPU)
    before = F.mse_loss(small(inputs), dense(inputs))
    nc.recover(small, list(tokens), teacher=dense, steps=30)
    assert F.mse_loss(small(inputs), dense(inputs)) < before


@pytest.mark.parametrize("masker", [prune.RandomUnstructured, "random", "refit"])
def test_pruning_leaves_the_gpus_random_state_alone(masker):
    model, state = mlp().to(GPU), torch.cuda.get_rng_state()
    nc.OneshotPruner(model, default(0.5), masker).compress([torch.randn(64, 8)])
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_captured_graph_sees_new_masks():
    model, x = mlp().to(GPU), torch.randn(5, 8, device=GPU)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    pruner = nc.AGPPruner(
        model, [{"op_types": ["default"], "final_sparsity": 0.8, "end_epoch": 4}], None
    )
    pruner.compress()
    for epoch in range(4):
        pruner.update_epoch(epoch)
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=2e-3)
