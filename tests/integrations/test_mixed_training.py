"""Loss scaling, accumulation, several optimizers, Accelerate and `torch.compile`."""

import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import nni_compress as nc
from tests.support import assert_same, batches, cross_entropy, mlp, sgd, train, zeros

FC1 = [{"op_names": ["fc1"], "sparsity": 0.5}]


def start(masker, count=3, config=FC1):
    torch.manual_seed(0)
    model = mlp()
    pruner = nc.OneshotPruner(model, config, masker, statistics_batch_num=count)
    return pruner.compress(), pruner


def scores(pruner, layer="fc1"):
    assert zeros(pruner.wrapper(layer).weight), "it hasn't cut yet"
    (statistic,) = pruner.wrapper(layer).statistics.values()
    return statistic.state_dict()


def scaled(masker, *, fused, scale, overflow_at=None, parts=1, set_to_none=True):
    model, pruner = start(masker)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, data = torch.amp.GradScaler("cpu", init_scale=scale), batches()
    if overflow_at is not None:
        data.insert(1, batches(seed=9)[0])
    for index, (inputs, labels) in enumerate(data):
        for part in range(parts):
            with torch.autocast("cpu", torch.bfloat16):
                loss = cross_entropy(model(inputs[part::parts]), (None, labels[part::parts]))
            scaler.scale(loss * (torch.inf if (index, part) == overflow_at else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=set_to_none)
    assert pruner.step == 3
    return scores(pruner)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("masker", ["taylorfo", "apoz"])
def test_neither_the_loss_scale_nor_an_overflow_changes_the_statistics(masker, fused):
    plain = scaled(masker, fused=fused, scale=1.0, parts=2)
    assert_same(scaled(masker, fused=fused, scale=1024.0, parts=2), plain)
    for part, to_none in [(0, True), (1, True), (0, False)]:
        arguments = {"overflow_at": (1, part), "set_to_none": to_none, "parts": 2}
        assert_same(scaled(masker, fused=fused, scale=1024.0, **arguments), plain)


@pytest.mark.parametrize("masker", ["taylorfo", "apoz"])
def test_accumulated_halves_equal_whole_batches(masker):
    model, whole = start(masker)
    train(model, sgd(model), batches())
    model, halves = start(masker)
    optimizer = sgd(model)
    for inputs, labels in batches():
        optimizer.zero_grad()
        for half in (slice(3), slice(3, None)):
            (cross_entropy(model(inputs[half]), (None, labels[half])) / 2).backward()
        optimizer.step()
    torch.testing.assert_close(scores(halves), scores(whole))


def test_two_optimizers_count_one_step_and_each_feeds_its_layers():
    both = [{"op_names": ["fc1", "fc2"], "sparsity": 0.5}]
    model, single = start("taylorfo", 2, both)
    train(model, sgd(model), batches(count=2))
    model, pruner = start("taylorfo", 2, both)
    optimizers = [sgd(model.fc1), sgd(model.fc2)]
    for batch in batches(count=4):
        model.zero_grad()
        cross_entropy(model(batch[0]), batch).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert pruner.step == 4
    assert (zeros(model.fc1.weight), zeros(model.fc2.weight)) == (64, 32)
    torch.testing.assert_close(scores(pruner, "fc1"), scores(single, "fc1"))
    torch.testing.assert_close(scores(pruner, "fc2"), scores(single, "fc2"))


@pytest.mark.parametrize("masker", ["taylorfo", "apoz"])
def test_accelerate_with_accumulation(masker):
    from accelerate import Accelerator
    from accelerate.state import GradientState

    # It is global, and other tests' Trainers leave their loader in it.
    GradientState._reset_state()  # noqa: SLF001
    model, plain = start(masker)
    train(model, sgd(model), batches())
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    model, optimizer = accelerator.prepare(model, sgd(model))
    pruner = nc.OneshotPruner(model, FC1, masker, optimizer, statistics_batch_num=3)
    pruner.compress()
    for inputs, labels in batches():
        for half in (slice(3), slice(3, None)):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(inputs[half]), (None, labels[half])))
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(scores(pruner), scores(plain))


def gradual(masker, counter=None, compiles_first=True):
    torch.manual_seed(0)
    model, config = mlp(), [{"op_names": ["fc1"], "final_sparsity": 0.5, "end_epoch": 3}]
    optimizer, run = sgd(model), torch.compile(model, backend=counter) if counter else model
    if compiles_first:
        cross_entropy(run(batches()[0][0]), batches()[0]).backward()
    pruner = nc.AGPPruner(run, [config[0] | {"initial_sparsity": 0.2}], optimizer, masker)
    pruner.compress()
    for epoch in range(3):
        pruner.update_epoch(epoch)
        train(run, optimizer, batches())
    return pruner.masks


@pytest.mark.parametrize("compiles_first", [True, False])
@pytest.mark.parametrize("masker", ["level", "taylorfo", "apoz"])
def test_a_compiled_model_gets_the_same_masks_and_compiles_once(masker, compiles_first):
    gc.collect()  # of earlier tests' pruners that still wait for activations
    torch.compiler.reset()
    counter = CompileCounter()
    assert_same(gradual(masker, counter, compiles_first), gradual(masker))
    assert counter.frame_count == 1


@pytest.mark.parametrize("masker", ["apoz", "refit_filter"])
def test_calibration_reaches_into_a_model_that_is_compiled_in_place(masker):
    masks = []
    for is_compiled in (False, True):
        torch.manual_seed(0)
        model, data = mlp().eval(), batches(count=6)
        if is_compiled:
            model.compile(backend="eager")
            with torch.no_grad():
                model(data[0][0])
        pruner = nc.OneshotPruner(model, FC1, masker, dummy_input=data[0][0])
        pruner.compress(data)
        masks.append(pruner.masks)
    assert_same(*masks)
