"""Scripts in the style of NNI's examples."""

import copy

import pytest
import torch

import nni_compress as nc
from nni_compress.compat import nni
from tests.support import (
    CONVS,
    assert_same,
    cnn,
    dead_filters,
    images,
    sgd,
    traces_of_pruning,
    train,
)

CONFIG = [CONVS | {"sparsity": 0.5}]
PRUNERS = [nc.TaylorFOWeightFilterPruner, nc.ActivationAPoZRankFilterPruner]


@pytest.mark.parametrize("kind", PRUNERS)
def test_the_latest_steps_before_compress_give_the_statistics(kind):
    early, data = cnn(), images(7)
    late = copy.deepcopy(early)
    pruner = kind(early, CONFIG, optimizer := sgd(early), statistics_batch_num=2)
    train(early, optimizer, data[:6])
    assert dead_filters(early.conv2.weight) == []
    pruner.compress()
    assert (len(dead_filters(early.conv2.weight)), pruner.step) == (8, 0)

    train(late, optimizer := sgd(late), data[:4])
    other = kind(late, CONFIG, optimizer, statistics_batch_num=2)
    other.compress()
    train(late, optimizer, data[4:6])
    assert_same(pruner.masks, other.masks)
    assert traces_of_pruning(pruner.finalize()) == []


@pytest.mark.parametrize("kind", PRUNERS)
def test_too_few_early_steps_are_made_up_for_afterwards(kind):
    model = cnn()
    pruner = kind(model, CONFIG, optimizer := sgd(model), statistics_batch_num=3)
    train(model, optimizer, images(2))
    assert dead_filters(pruner.compress().conv2.weight) == []
    train(model, optimizer, images(1))
    assert len(dead_filters(model.conv2.weight)) == 8


def test_nnis_names(tmp_path):
    model, x = cnn(), torch.randn(2, 4, 5, 5)
    flops, params, rows = nni.count_flops_params(model, (1, 4, 5, 5), verbose=False)
    assert flops == 25 * 9 * (4 * 8 + 8 * 16) + 16 * 4 == sum(row["flops"] for row in rows)
    assert params == sum(parameter.numel() for parameter in model.parameters())

    pruner = nc.OneshotPruner(model, CONFIG, nni.L1FilterPrunerMasker, dummy_input=x)
    assert pruner.compress() is pruner.bound_model
    pruner.export_model(tmp_path / "model.pt", tmp_path / "masks.pt")
    pruner._unwrap_model()  # noqa: SLF001
    nc.ModelSpeedup(model, x, tmp_path / "masks.pt").speedup_model()
    assert nni.count_flops_params(model, x)[0] == 25 * 9 * (4 * 4 + 4 * 8) + 8 * 4
