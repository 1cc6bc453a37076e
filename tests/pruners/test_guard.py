"""Masks hold under any optimizer, and the model stays ordinary."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import nni_compress as nc
from tests.forking import run_forked
from tests.support import (
    assert_same,
    batches,
    cross_entropy,
    default,
    mlp,
    named,
    needs_muon,
    sgd,
    snapshot,
    traces_of_pruning,
    train,
    zeros,
)


class Noisy(torch.optim.SGD):
    """Moves every weight whatever its gradient, in a step that calls another."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().add_(torch.rand_like(parameter))


OPTIMIZERS = {
    "momentum": sgd,
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, fused=True),
    "muon": lambda model: torch.optim.Muon([model.fc1.weight, model.fc2.weight]),
    "lbfgs": lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3),
    "noisy": lambda model: Noisy(model.parameters(), lr=0.01),
}


def step(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[0]), batch)
        loss.backward()
        return loss

    optimizer.step(closure)


@pytest.mark.parametrize("how", ["passed", "made before", "made after"])
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=needs_muon) if kind == "muon" else kind for kind in OPTIMIZERS],
)
def test_zeros_are_exact_after_each_step_and_the_rest_trains(kind, how):
    model = mlp()
    optimizer = OPTIMIZERS[kind](model)
    step(model, optimizer, batches()[0])  # gives the weights that will be cut some momentum
    nc.LevelPruner(model, default(0.5), optimizer if how == "passed" else None).compress()
    gc.collect()  # the pruner was dropped
    if how == "made after":
        optimizer = OPTIMIZERS[kind](model)
    cut, before = model.fc1.weight == 0, model.fc1.weight.clone()
    for batch in batches():
        step(model, optimizer, batch)
        assert torch.equal(model.fc1.weight == 0, cut)
        assert not model.fc1.weight[cut].signbit().any()
    assert (model.fc1.weight != before)[~cut].float().mean() > 0.9


def test_adam_trains_the_kept_weights_as_if_masked_by_hand():
    model = nc.LevelPruner(mlp(), default(0.5)).compress()
    reference = copy.deepcopy(model)
    for parameter in reference.parameters():
        parameter.register_hook(lambda gradient, kept=parameter != 0: gradient * kept)
    for each in (model, reference):
        train(each, torch.optim.Adam(each.parameters()), batches(count=70))
    assert_same(snapshot(model), snapshot(reference))


@pytest.mark.parametrize("made_before", [True, False])
def test_a_scheduler_sees_a_plain_run(made_before):
    model = mlp()
    optimizer = sgd(model, lr=1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if made_before else None
        nc.LevelPruner(model, default(0.5), optimizer).compress()
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for rate in (1.0, 0.5, 0.25):
            assert optimizer.param_groups[0]["lr"] == rate
            train(model, optimizer, batches(count=1))
            scheduler.step()


def test_clipping_sees_only_the_kept_weights():
    model = nc.LevelPruner(mlp(), default(0.9)).compress()
    unguarded, batch = copy.deepcopy(model), batches()[0]
    for each in (model, unguarded):
        cross_entropy(each(batch[0]), batch).backward()
    kept = torch.cat([p.grad[p != 0] for p in unguarded.parameters()])
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
    torch.testing.assert_close(norm, kept.norm())
    assert norm < nn.utils.clip_grad_norm_(unguarded.parameters(), 1e9)


def test_sparse_gradients_are_masked():
    model = nc.LevelPruner(named(table=nn.Embedding(6, 4, sparse=True)), default(0.5)).compress()
    model(torch.tensor([0, 1, 1, 2, 3, 4, 5])).sum().backward()
    assert torch.equal(model.table.weight.grad.to_dense() == 0, model.table.weight == 0)


def test_a_layer_that_is_unfrozen_later_is_guarded():
    model = nc.LevelPruner(mlp().requires_grad_(False), default(0.5)).compress()
    assert not model.fc1.weight.requires_grad
    model.requires_grad_(True)(torch.randn(9, 8)).sum().backward()
    assert not model.fc1.weight.grad[model.fc1.weight == 0].any()


@pytest.mark.parametrize("assign", [False, True])
def test_masks_hold_when_other_weights_are_loaded(assign):
    model = nc.LevelPruner(mlp(), default(0.5)).compress()
    cut = model.fc1.weight == 0
    model.load_state_dict(mlp().state_dict(), assign=assign)
    assert torch.equal(model.fc1.weight == 0, cut)
    train(model, Noisy(model.parameters()), batches())
    assert torch.equal(model.fc1.weight == 0, cut)


def test_masks_follow_a_change_of_dtype_and_layout():
    model = nc.LevelPruner(named(conv=nn.Conv2d(200, 200, 3)), default(0.5)).compress()
    cut = model.conv.weight == 0
    model.to(torch.float64, memory_format=torch.channels_last)
    Noisy(model.parameters()).step()
    assert torch.equal(model.conv.weight == 0, cut)


def test_a_cut_inside_autocast_takes_effect():
    model, inputs = mlp(), torch.randn(3, 8)
    with torch.autocast("cpu"):
        model(inputs)
        outputs = nc.LevelPruner(model, default(0.9)).compress()(inputs)
        assert_same(outputs, copy.deepcopy(model)(inputs))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_the_zeros_and_is_not_guarded(duplicate):
    model = nc.LevelPruner(mlp(), default(0.5)).compress()
    collecting = nc.ActivationAPoZRankFilterPruner(model, [{"op_names": ["fc1"], "sparsity": 0.5}])
    collecting.compress()
    assert b"nni_compress" not in pickle.dumps(model)

    twin = duplicate(model)
    assert_same(snapshot(twin), snapshot(model))
    twin.load_state_dict(snapshot(model))
    train(twin, Noisy(twin.parameters()), batches())
    assert zeros(twin.fc1.weight) == 0
    assert collecting.calc_mask(model.fc1) is None


def test_a_masked_model_compiles_whole_and_trains():
    model = nc.LevelPruner(mlp(), default(0.5)).compress()
    train(torch.compile(model, fullgraph=True, backend="aot_eager"), sgd(model), batches())
    assert zeros(model.fc1.weight) == 64
    assert not model.fc1.weight.grad[model.fc1.weight == 0].any()


def test_names_need_no_prefix_in_a_compiled_model():
    compiled = torch.compile(mlp(), backend="eager")
    assert nc.LevelPruner(compiled, [{"op_names": ["fc1"], "sparsity": 0.5}]).compress() is compiled
    assert zeros(compiled.fc1.weight) == 64


def test_save_pretrained_writes_the_zeros(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    nc.LevelPruner(model, default(0.5)).compress().save_pretrained(tmp_path)
    assert_same(snapshot(GPT2LMHeadModel.from_pretrained(tmp_path)), snapshot(model))
    assert zeros(model.transformer.h[0].mlp.c_fc.weight) == 128


def test_torchs_transformer_layer_trains_and_honours_masks_on_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    nc.LevelPruner(layer, default(0.5)).compress()
    optimizer, inputs = sgd(layer), torch.randn(3, 5, 8)
    before = layer.self_attn.in_proj_weight.clone()
    (layer(inputs) * inputs).sum().backward()
    optimizer.step()
    assert not torch.equal(layer.self_attn.in_proj_weight, before)
    assert zeros(layer.self_attn.in_proj_weight) == 96
    assert zeros(layer.self_attn.out_proj.weight) == 32
    slow = layer(inputs)
    with torch.no_grad():
        torch.testing.assert_close(layer.eval()(inputs), slow)


@pytest.mark.parametrize("by_function", [False, True])
def test_finalize_leaves_zeros_and_nothing_else(by_function):
    model = mlp()
    pruner = nc.LevelPruner(model, default(0.5))
    pruner.compress()
    assert (nc.finalize(model) if by_function else pruner.finalize()) is model
    assert (zeros(model.fc1.weight), traces_of_pruning(model)) == (64, [])
    assert zeros(pruner.masks["fc1.weight"]) == 64
    Noisy(model.parameters()).step()
    assert zeros(model.fc1.weight) == 0


def test_after_finalize_a_step_runs_none_of_our_code():
    script = """
import sys, torch, nni_compress
from tests.support import default, mlp, sgd
model = mlp(); optimizer = sgd(model)
pruner = nni_compress.LevelPruner(model, default(0.5), optimizer)
def runs_our_code():
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_globals["__name__"]))
    optimizer.step()
    sys.setprofile(None)
    return any(name.startswith("nni_compress") for name in files)
pruner.compress(); print(runs_our_code()); pruner.finalize(); print(runs_our_code())
"""
    assert run_forked("-c", script).split() == ["True", "False"]


def test_finalize_may_be_called_inside_a_step():
    model = mlp()
    optimizer = sgd(model)
    nc.LevelPruner(model, default(0.5), optimizer).compress()
    optimizer.step(lambda: nc.finalize(model))
    assert traces_of_pruning(model) == []


def test_a_dropped_model_is_freed():
    model = nc.LevelPruner(mlp(), default(0.5)).compress()
    train(model, sgd(model), batches())
    weight = weakref.ref(model.fc1.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("masker", ["level", "random"])
def test_a_second_pruner_builds_on_the_first(masker):
    model = mlp()
    first = nc.LevelPruner(model, default(0.5))
    cut = first.compress().fc1.weight == 0
    nc.OneshotPruner(model, default(0.75), masker).compress()
    first.finalize()  # it has nothing left to release
    train(model, Noisy(model.parameters()), batches())
    assert zeros(model.fc1.weight) == 96
    assert not model.fc1.weight[cut].any()


def test_a_second_pruner_stops_the_first_ones_schedule_on_its_own_layers_only():
    model = mlp()
    config = [{"op_types": ["Linear"], "final_sparsity": 0.75, "end_epoch": 3}]
    gradual = nc.AGPPruner(model, config, None)
    gradual.compress()
    nc.LevelPruner(model.fc1, default(0.25)).compress()
    gradual.update_epoch(2)
    assert (zeros(model.fc1.weight), zeros(model.fc2.weight)) == (32, 48)


def test_the_last_pruner_releases_what_it_inherited_and_reports_earlier_cuts():
    model = mlp()
    nc.L1FilterPruner(model, [{"op_names": ["fc1"], "sparsity": 0.5}]).compress()
    second = nc.LevelPruner(model, default(0.25))
    second.compress()
    assert "earlier cuts stay" in second.report().layers[0].note
    assert traces_of_pruning(second.finalize()) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, torch.optim.swa_utils.AveragedModel])
def test_apply_masks_serves_a_copy_and_weights_changed_by_hand(duplicate):
    model = mlp()
    average, pruner = duplicate(model), nc.LevelPruner(model, default(0.5))
    pruner.compress()
    nn.init.ones_(model.fc1.weight)
    pruner.apply_masks()
    pruner.apply_masks(average)
    assert zeros(model.fc1.weight) == zeros(next(average.parameters())) == 64
