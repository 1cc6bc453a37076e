"""Each masker's formula, on numbers small enough to work out by hand."""

import pytest
import torch
from torch import nn

import nni_compress as nc
from nni_compress.maskers.fpgm import summed_distances
from tests.support import assert_same, dead_filters, fc, linear, named, zeros


def scores(pruner, name="fc"):
    return pruner.masker.score(pruner.wrapper(name)).tolist()


def test_level_keeps_the_largest_magnitudes():
    model = nc.LevelPruner(linear([[-9, 0.1, -0.2, 5]]), fc(0.5)).compress()
    assert model.fc.weight.tolist() == [[-9, 0, 0, 5]]


@pytest.mark.parametrize(
    ("sparsity", "cut"), [(0, 0), (0.29, 29), (0.5, 50), (0.999, 99), (1, 100)]
)
def test_tied_weights_are_cut_exactly_and_by_position(sparsity, cut):
    model = nc.LevelPruner(linear(torch.ones(10, 10)), fc(sparsity)).compress()
    assert model.fc.weight.flatten().tolist() == [0] * cut + [1] * (100 - cut)


@pytest.mark.parametrize("masker", ["l1", "l2", "fpgm", "apoz", "mean_activation"])
def test_tied_filters_are_cut_exactly_and_by_position(masker):
    pruner = nc.OneshotPruner(linear(torch.ones(10, 10)), fc(0.5), masker)
    assert dead_filters(pruner.compress([torch.ones(2, 10)]).fc.weight) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("masker", "arguments", "expected"),
    [
        ("l1", {}, [7, 6]),
        ("l2", {}, [5, 6]),
        ("ln", {"norm": "inf"}, [4, 6]),
        ("ln", {"norm": 1, "dim": 1}, [3, 10]),
    ],
)
def test_norms(masker, arguments, expected):
    pruner = nc.OneshotPruner(linear([[3, -4], [0, 6]]), fc(0.5), masker, **arguments)
    assert scores(pruner) == expected


def test_fpgm_sums_distances_to_the_filters_that_are_left():
    model = linear([[1], [2], [4], [11]])
    pruner = nc.FPGMPruner(model, fc(0.25))
    assert scores(pruner) == pytest.approx([14, 12, 12, 26])
    pruner.compress()
    assert scores(pruner) == pytest.approx([13, 0, 10, 17])


def test_fpgm_is_accurate_far_from_the_origin():
    points = torch.randn(600, 20) + 1000
    exact = (points.double()[:, None] - points.double()).norm(dim=2).sum(1)
    torch.testing.assert_close(summed_distances(points).double(), exact, rtol=1e-5, atol=0)


class MyTaylor(nc.StructuredWeightMasker):
    class Products(nc.Statistic):
        observes = "gradient"

        def update(self, gradient):
            self.add(total=((self.wrapper.weight * gradient) ** 2).sum(1))

    statistics = {"products": Products}

    def score(self, wrapper):
        return wrapper.statistics["products"]["total"]


class MyAPoZ(nc.StructuredWeightMasker):
    class Zeros(nc.Statistic):
        observes = "normalized_outputs"

        def update(self, outputs):
            self.add(zeros=(outputs <= 0).sum(0), samples=len(outputs))

    statistics = {"zeros": Zeros}

    def score(self, wrapper):
        return 1 - wrapper.statistics["zeros"]["zeros"] / wrapper.statistics["zeros"]["samples"]


TAYLOR_WEIGHT = [[1, 2], [3, -1]]
TAYLOR_INPUTS = [torch.tensor([[1.0, 2.0]]), torch.tensor([[-1.0, 1.0]])]


def taylor_loss(outputs, _=None):
    """2 y0 + y1, so that the gradient's rows are 2x and x."""
    return outputs[0] @ torch.tensor([2.0, 1.0])


@pytest.mark.parametrize("masker", ["taylorfo", MyTaylor])
class TestTaylor:
    def test_from_calibration(self, masker):
        pruner = nc.OneshotPruner(linear(TAYLOR_WEIGHT), fc(0.5), masker)
        model = pruner.compress(TAYLOR_INPUTS, loss=taylor_loss)
        # (1*2)^2 + (2*4)^2 + (1*-2)^2 + (2*2)^2, and (3*1)^2 + (-1*2)^2 + (3*-1)^2 + (-1*1)^2
        assert scores(pruner) == [88, 23]
        assert dead_filters(model.fc.weight) == [1]

    @pytest.mark.parametrize("with_closure", [False, True])
    def test_from_steps_takes_the_weights_before_each(self, masker, with_closure):
        model = linear(TAYLOR_WEIGHT)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        pruner = nc.OneshotPruner(model, fc(0.5), masker, optimizer, statistics_batch_num=2)
        pruner.compress()
        for inputs in TAYLOR_INPUTS:

            def backward(inputs=inputs):
                optimizer.zero_grad()
                taylor_loss(model(inputs)).backward()

            optimizer.step(backward if with_closure else backward())
        # The first step leaves [[-1, -2], [2, -3]]: 68 + 2^2 + 4^2, and 13 + 2^2 + 3^2
        assert scores(pruner) == [88, 26]


@pytest.mark.parametrize("masker", ["apoz", MyAPoZ])
class TestAPoZ:
    inputs = (torch.tensor([[-1.0], [1.0], [2.0]]), torch.tensor([[3.0]]))

    def test_counts_samples_and_not_batches(self, masker):
        pruner = nc.OneshotPruner(linear([[1], [-1], [1]], [0, 0, -1.5]), fc(0.4), masker)
        assert dead_filters(pruner.compress(self.inputs).fc.weight) == [1]
        assert scores(pruner) == [3 / 4, 1 / 4, 2 / 4]

    @pytest.mark.parametrize(
        ("between", "expected"), [(nn.Identity(), [1 / 4, 1]), (nn.ReLU(True), [3 / 4, 1 / 4])]
    )
    def test_looks_behind_a_batch_norm_that_directly_follows(self, masker, between, expected):
        model = named(fc=linear([[1], [-1]]).fc, between=between, norm=nn.BatchNorm1d(2))
        model.norm.bias.detach().copy_(torch.tensor([-2.5, 10]))
        pruner = nc.OneshotPruner(model, fc(0.5), masker)
        pruner.compress(self.inputs)
        assert scores(pruner) == expected


@pytest.mark.parametrize(("activation", "expected"), [("relu", [5, 1]), ("relu6", [3, 1])])
def test_mean_activation(activation, expected):
    pruner = nc.ActivationMeanRankFilterPruner(linear([[1], [-1]]), fc(0.5), None, activation)
    pruner.compress([torch.tensor([[10.0], [-2.0]])])
    assert scores(pruner) == expected


@pytest.mark.parametrize("masker", ["random", "random_filter"])
def test_chance_depends_on_the_seed_alone(masker):
    def mask(seed):
        model = linear(torch.randn(30, 30))
        state = torch.get_rng_state()
        nc.OneshotPruner(model, fc(0.5), masker, seed=seed).compress()
        assert_same(torch.get_rng_state(), state)
        return model.fc.weight == 0

    assert torch.equal(mask(1), mask(1))
    assert not torch.equal(mask(1), mask(2))


@pytest.mark.parametrize(("width", "kept"), [(-1, 0), (0, 0), (1, 3), (3, 8)])
def test_a_band_keeps_its_diagonals(width, kept):
    model = linear(torch.ones(3, 5))
    nc.OneshotPruner(model, fc(nearliness=width), "nearly_diagonal").compress()
    assert zeros(model.fc.weight) == 15 - kept


@pytest.mark.parametrize(("width", "message"), [(2, "odd"), (7, "'fc'.* 3 x 5, too small")])
def test_a_band_that_cannot_be_is_refused(width, message):
    with pytest.raises(nc.ConfigError, match=message):
        nc.OneshotPruner(linear(torch.ones(3, 5)), fc(), "nearly_diagonal", nearliness=width)


@pytest.mark.parametrize("masker", ["level", "l1", "fpgm", "apoz", "mean_activation"])
def test_nan_names_the_layer_and_changes_nothing(masker):
    model = named(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight.detach()[0, 0] = torch.nan
    pruner = nc.OneshotPruner(model, [{"op_names": ["a", "b"], "sparsity": 0.5}], masker)
    with pytest.raises(ValueError, match="'b' contain NaN"):
        pruner.compress([torch.randn(3, 4)])
    assert zeros(model.a.weight) == 0
