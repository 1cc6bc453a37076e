"""The extension points, used through public names only."""

import pytest
import schema
import torch
from torch import nn

import nni_compress as nc
from nni_compress import maskers
from nni_compress.maskers.registry import MASKERS
from tests.support import assert_same, default, fc, linear, mlp, sgd, snapshot, zeros


class Nearest(nc.WeightMasker):
    config_keys = {"centre": schema.Or(int, float)}
    centre = 0

    def score(self, wrapper):
        return -(wrapper.weight - wrapper.config["centre"]).abs()


def answering(answer):
    class Custom(nc.WeightMasker):
        def calc_mask(self, sparsity, wrapper, wrapper_idx=None):
            return answer(wrapper)

    return Custom


@pytest.fixture
def _own_registry():
    before = dict(MASKERS)
    yield
    MASKERS.clear()
    MASKERS.update(before)


@pytest.mark.parametrize(
    ("entry", "arguments", "expected"),
    [
        ({}, {}, [1, 0, 0, 0]),
        ({}, {"centre": 3}, [0, 0, 3, 0]),
        ({}, {"masker_args": {"centre": 4}}, [0, 0, 0, 4]),
        ({"centre": 2}, {"centre": 3}, [0, 2, 0, 0]),
    ],
)
def test_config_keys_default_to_the_maskers_arguments(entry, arguments, expected):
    pruner = nc.OneshotPruner(linear([[1, 2, 3, 4]]), fc(0.75, **entry), Nearest, **arguments)
    assert pruner.compress().fc.weight.tolist() == [expected]


def test_config_keys_and_arguments_are_checked():
    with pytest.raises(nc.ConfigError, match=r"config_list\[0\]: 'centre' is 'x'"):
        nc.OneshotPruner(linear([[1]]), fc(0.5, centre="x"), Nearest)
    with pytest.raises(nc.ConfigError, match="'center'.*did you mean 'centre'"):
        nc.OneshotPruner(linear([[1]]), fc(0.5), Nearest, center=1)


@pytest.mark.parametrize("keys", [{"pattern": "2:4"}, {"sparsity": 0.5, "block_shape": [1, 2]}])
def test_patterns_come_with_the_base_class_and_take_negative_scores(keys):
    model = nc.OneshotPruner(linear([[1, 2, 3, 4]]), fc(**keys), Nearest).compress()
    assert model.fc.weight.tolist() == [[1, 2, 0, 0]]


def test_rows_can_be_ranked_apart():
    class ByRow(Nearest):
        compare = "row"

    model = nc.OneshotPruner(linear([[1, 2], [4, 3]]), fc(0.5), ByRow).compress()
    assert model.fc.weight.tolist() == [[1, 0], [0, 3]]
    with pytest.raises(nc.ConfigError, match="within rows"):
        nc.OneshotPruner(model, fc(0.5), ByRow, global_sort=True)


def test_the_masker_can_be_assigned_until_compress():
    model = linear([[1, 2]])
    pruner = nc.LevelPruner(model, fc(0.5))
    pruner.masker = Nearest(model, pruner)
    assert pruner.compress().fc.weight.tolist() == [[1, 0]]
    with pytest.raises(nc.ConfigError, match="after compress"):
        pruner.masker = Nearest(model, pruner)


@pytest.mark.usefixtures("_own_registry")
def test_a_registered_name_works_and_cannot_be_stolen():
    nc.register_masker("nearest")(Nearest)
    assert nc.OneshotPruner(linear([[1, 2]]), fc(0.5), "nearest").compress().fc.weight[0, 0] == 1
    with pytest.raises(nc.ConfigError, match="belongs to LevelMasker"):
        nc.register_masker("level")(Nearest)
    with pytest.raises(nc.ConfigError, match="did you mean 'nearest'"):
        nc.OneshotPruner(mlp(), default(0.5), "neerest")


def test_calc_mask_can_give_float_masks_and_new_values():
    answer = {
        "weight_mask": torch.tensor([[0.0, 1.0]]),
        "bias_mask": torch.tensor([0.0]),
        "values": {"weight": torch.tensor([[7.0, 8.0]])},
    }
    model = nc.OneshotPruner(linear([[1, 2]], [3]), fc(0.5), answering(lambda _: answer)).compress()
    assert (model.fc.weight.tolist(), model.fc.bias.tolist()) == ([[0, 8]], [0])


def test_a_masker_that_is_not_ready_is_asked_again_at_each_step():
    model, answers = linear([[1, 2]]), [None, None, {"weight_mask": torch.tensor([[1, 0]])}]
    optimizer = sgd(model)
    nc.OneshotPruner(model, fc(0.5), answering(lambda _: answers.pop(0)), optimizer).compress()
    counts = []
    for _ in range(3):
        optimizer.step()
        counts.append(zeros(model.fc.weight))
    assert counts == [0, 1, 1]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda w: w.weight_mask, "return {'weight_mask'"),
        (lambda w: {"weight_mask": w.weight_mask.T}, r"shaped as stored, \[16, 8\]"),
        (lambda w: {"weight_mask": w.weight}, "other than 0 and 1"),
        (lambda w: {"weight_mask": w.weight_mask, "bias_msk": None}, "did you mean 'bias_mask'"),
        (lambda w: {"weight_mask": w.weight_mask, "values": {"weight": w.weight / 0}}, "NaN"),
    ],
)
def test_a_wrong_answer_names_the_layer_and_changes_nothing(answer, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match=f"'fc1'.*{message}"):
        nc.OneshotPruner(model, default(0.5), answering(answer)).compress()
    assert_same(snapshot(model), before)


def test_a_score_of_the_wrong_shape_is_explained():
    class Wrong(nc.StructuredWeightMasker):
        def score(self, wrapper):
            return wrapper.weight

    with pytest.raises(ValueError, match=r"'fc' is \[1, 2\], but must be a tensor of shape \[1\]"):
        nc.OneshotPruner(linear([[1, 2]]), fc(0.5), Wrong).compress()


def test_a_masker_without_a_method_is_refused():
    with pytest.raises(nc.ConfigError, match="neither score nor calc_mask"):
        nc.OneshotPruner(mlp(), default(0.5), nc.WeightMasker)


def test_a_new_pruner_says_when_and_how_much():
    class Ramp(nc.Pruner):
        config_keys = nc.Pruner.config_keys | {"per_epoch": float}

        def compute_target_sparsity(self, config):
            return min(config["sparsity"], config["per_epoch"] * self.epoch)

    model = linear(torch.randn(10, 10))
    pruner = Ramp(model, fc(0.5, per_epoch=0.2), pruning_algorithm="l1")
    pruner.compress()
    for epoch, expected in enumerate([0, 20, 40, 50]):
        pruner.update_epoch(epoch)
        assert zeros(model.fc.weight) == expected


def test_a_masker_that_changes_the_weights_is_caught():
    class Careless(nc.WeightMasker):
        def score(self, wrapper):
            return wrapper.weight.abs_()

    with pytest.raises(ValueError, match="changed the weights of 'fc1'"):
        nc.OneshotPruner(mlp(), default(0.5), Careless).compress()


def test_every_built_in_masker_can_be_imported():
    built_in = {kind for kind in MASKERS.values() if kind.__module__.startswith("nni_compress.")}
    assert built_in <= {getattr(maskers, name) for name in maskers.__all__}


@pytest.mark.parametrize("name", ["LevelMasker", "RefitMasker", "SparseGPTMasker", "WandaMasker"])
def test_a_subclass_of_a_built_in_masker_cuts_by_its_own_score(name):
    class RightHalf(getattr(maskers, name)):
        def score(self, wrapper):
            return torch.arange(8.0).expand(wrapper.shape)

    model = nn.Linear(8, 4)
    nc.OneshotPruner(model, default(0.5), RightHalf).compress([torch.randn(64, 8)])
    assert (model.weight != 0).tolist() == [[False] * 4 + [True] * 4] * 4
