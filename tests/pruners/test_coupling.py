import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.maskers.registry import MASKERS
from tests import zoo
from tests.support import cnn, cross_entropy, dead_filters, default, images, linear, sgd, train
from tests.surgery.support import Net, assert_computes_the_same, widths

X = torch.ones(2, 1)
FILTER_MASKERS = [n for n, kind in MASKERS.items() if issubclass(kind, nc.StructuredWeightMasker)]


def residual(a=(1, 2, 3, 4), b=(1, 2, 3, 4)):
    first, second = (linear(torch.tensor(values)[:, None]).fc for values in (a, b))
    parts = {"a": first, "b": second, "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 2)}
    return Net(lambda m, x: m.head(m.norm(m.a(x) + m.b(x))), **parts)


def test_selecting_one_producer_cuts_the_whole_group():
    pruner = nc.L1FilterPruner(residual(), [{"op_names": ["a"], "sparsity": 0.5}], dummy_input=X)
    pruner.compress()
    masks = pruner.masks
    assert set(masks) == {"a.weight", "b.weight", "norm.weight", "norm.bias", "head.weight"}
    kept = [False, False, True, True]
    assert masks.pop("head.weight").tolist() == [kept, kept]
    assert all(mask.flatten().tolist() == kept for mask in masks.values())


def test_scores_add_up_after_each_layer_is_normalised():
    model = residual(a=(100, 110, 120, 130), b=(9, 1, 9, 9))
    nc.L1FilterPruner(model, default(0.25), dummy_input=X, dependency_aware=True).compress()
    assert dead_filters(model.a.weight) == [1]


def test_the_smallest_sparsity_asked_wins():
    config = [{"op_names": ["a"], "sparsity": 0.75}, {"op_names": ["b"], "sparsity": 0.25}]
    pruner = nc.L1FilterPruner(residual(), config, dummy_input=X)
    assert dead_filters(pruner.compress().a.weight) == [0]
    assert "coupled to a layer with a target of 25.0%" in pruner.report().layers[0].note


def test_an_excluded_producer_keeps_its_width():
    config = [*default(0.5), {"op_names": ["b"], "exclude": True}]
    pruner = nc.L1FilterPruner(residual(), config, dummy_input=X)
    assert widths(nc.shrink(pruner.compress(), X).model) == [(1, 4), (1, 4), (4, 2)]
    notes = [layer.note for layer in pruner.report()]
    assert notes == ["coupled to the excluded 'b'", "they are the model's output"]


def test_an_excluded_consumer_follows_its_producer():
    config = [*default(0.5), {"op_names": ["head"], "exclude": True}]
    model = nc.L1FilterPruner(residual(), config, dummy_input=X).compress()
    assert widths(nc.shrink(model, X).model) == [(1, 2), (1, 2), (2, 2)]


def test_slim_cuts_through_a_norm_that_spans_two_groups():
    parts = {
        "a": nn.Linear(1, 4),
        "b": nn.Linear(1, 4),
        "norm": nn.BatchNorm1d(8),
        "head": nn.Linear(8, 2),
    }
    model = Net(lambda m, x: m.head(m.norm(torch.cat([m.a(x), m.b(x)], 1))), **parts)
    model.norm.weight.detach().copy_(torch.tensor([1, 2, 3, 8, 4, 5, 6, 7]))
    pruner = nc.SlimPruner(model, default(0.5), dummy_input=X)
    assert widths(nc.shrink(pruner.compress(), X).model) == [(1, 1), (1, 3), (4, 2)]
    assert pruner.report().layers[0].units == "4/8 filters"


@pytest.mark.parametrize("masker", FILTER_MASKERS)
@pytest.mark.parametrize("arguments", [{}, {"global_sort": True}, {"regrow": True}])
def test_agp_with_any_filter_masker_shrinks_exactly_to_rounded_widths(masker, arguments):
    model, inputs = cnn(), images()[0][0]
    optimizer = sgd(zoo.enliven(model, inputs).train(), lr=0.01)
    config = [{"op_types": ["default"], "final_sparsity": 0.7, "end_epoch": 3}]
    pruner = nc.AGPPruner(
        model, config, optimizer, masker, dummy_input=inputs, round_to=4, **arguments
    )
    pruner.compress(images(), loss=cross_entropy)
    for epoch in range(3):
        pruner.update_epoch(epoch)
        train(model, optimizer, images())
    small = nc.shrink(pruner.finalize(), inputs).model
    kept = small.conv1.out_channels, small.conv2.out_channels
    assert kept in ([(4, 8), (4, 4), (8, 4)] if "global_sort" in arguments else [(4, 8)])
    assert_computes_the_same(small, model, inputs)


def test_a_dummy_input_that_does_not_fit_is_blamed():
    with pytest.raises(nc.ConfigError, match="fails on dummy_input with RuntimeError"):
        nc.L1FilterPruner(cnn(), default(0.5), dummy_input=torch.ones(2, 9))
