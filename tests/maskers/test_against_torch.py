"""On weights without ties, and where the counts agree, our masks are torch's."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.pruning import NearlyDiagonalSparsifier, WeightNormSparsifier
from torch.nn.utils import prune

import nni_compress as nc
from tests.support import assert_same, dead_filters, default, fc, mlp, named, zeros

LAYERS = [lambda: nn.Linear(240, 120), lambda: nn.Conv2d(8, 12, 3)]


def ours(model, config, masker="level", **arguments):
    pruner = nc.OneshotPruner(copy.deepcopy(model), config, masker, **arguments)
    pruner.compress()
    return pruner.masks


def torch_ao(model, sparsifier):
    sparsifier.prepare(model, [{"tensor_fqn": "fc.weight"}])
    sparsifier.step()
    return model.fc.parametrizations.weight[0].mask.bool()


@pytest.mark.parametrize("build", LAYERS)
@pytest.mark.parametrize("sparsity", [0.25, 0.5, 0.75])
class TestPrune:
    def test_l1_unstructured(self, build, sparsity):
        model = named(fc=build())
        mask = ours(model, fc(sparsity))["fc.weight"]
        assert_same(mask, prune.l1_unstructured(model.fc, "weight", sparsity).weight_mask.bool())

    @pytest.mark.parametrize("norm", [1, 2, 3, float("inf"), "fro"])
    @pytest.mark.parametrize("dim", [0, 1])
    def test_ln_structured(self, build, sparsity, norm, dim):
        model = named(fc=build())
        mask = ours(model, fc(sparsity, norm=norm, dim=dim), "ln")["fc.weight"]
        prune.ln_structured(model.fc, "weight", sparsity, 2 if norm == "fro" else norm, dim)
        assert_same(mask, model.fc.weight_mask.bool())

    def test_global_unstructured(self, build, sparsity):
        model = named(a=build(), b=nn.Linear(200, 16))
        masks = ours(model, default(sparsity), global_sort=True)
        weights = [(layer, "weight") for layer in model]
        prune.global_unstructured(weights, prune.L1Unstructured, amount=sparsity)
        assert_same(list(masks.values()), [layer.weight_mask.bool() for layer in model])


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize(
    ("shape", "zeros_per_block"), [((1, 1), 1), ((1, 4), 4), ((2, 2), 4), ((4, 1), 4), ((1, 4), 2)]
)
def test_weight_norm_sparsifier(shape, zeros_per_block, norm):
    model = named(fc=nn.Linear(32, 24))
    config = fc(0.75, block_shape=shape, zeros_per_block=zeros_per_block, block_norm=norm)
    mask = ours(model, config)["fc.weight"]
    assert_same(mask, torch_ao(model, WeightNormSparsifier(0.75, shape, zeros_per_block, norm)))


def test_two_of_four():
    model = named(fc=nn.Linear(32, 24))
    mask = ours(model, fc(pattern="2:4"))["fc.weight"]
    assert_same(mask, torch_ao(model, WeightNormSparsifier(1.0, (1, 4), 2)))


@pytest.mark.parametrize("width", [0, 1, 3, 9])
def test_nearly_diagonal_sparsifier(width):
    model = named(fc=nn.Linear(8, 5))
    mask = ours(model, fc(), "nearly_diagonal", nearliness=width)["fc.weight"]
    assert_same(mask, torch_ao(model, NearlyDiagonalSparsifier(width)))


class EveryOther(prune.BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t, default_mask):
        mask = default_mask.clone()
        mask.view(-1)[::2] = 0
        return mask


class TestTorchMethods:
    def test_one_with_an_amount_gets_our_exact_count(self):
        model = mlp()
        assert_same(ours(model, default(0.29), prune.L1Unstructured), ours(model, default(0.29)))

    def test_one_without_an_amount_needs_no_sparsity(self):
        mask = ours(mlp(), [{"op_names": ["fc1"]}], EveryOther)["fc1.weight"]
        assert mask.flatten().tolist() == [False, True] * 64

    def test_a_random_one_follows_the_seed(self):
        masks = [ours(mlp(), default(0.5), prune.RandomUnstructured, seed=s) for s in (1, 1, 2)]
        assert_same(masks[0], masks[1])
        assert not torch.equal(masks[0]["fc1.weight"], masks[2]["fc1.weight"])

    @pytest.mark.parametrize(
        ("method", "arguments"),
        [(prune.RandomUnstructured, {}), (prune.LnStructured, {"n": 2, "dim": 0})],
    )
    def test_a_schedule_does_not_compound(self, method, arguments):
        model = mlp()
        config = [{"op_names": ["fc1"], "final_sparsity": 0.5, "end_epoch": 4}]
        pruner = nc.AGPPruner(model, config, None, method, **arguments)
        pruner.compress()
        for epoch in range(4):
            pruner.update_epoch(epoch)
        assert zeros(model.fc1.weight) == 64
        assert len(dead_filters(model.fc1.weight)) == (8 if arguments else 0)

    def test_missing_arguments_are_reported_at_construction(self):
        with pytest.raises(nc.ConfigError, match="LnStructured.*'n'"):
            nc.OneshotPruner(mlp(), default(0.5), prune.LnStructured)
