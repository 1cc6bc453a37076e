import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import nni_compress as nc
from tests import zoo
from tests.support import (
    CONVS,
    assert_same,
    cnn,
    default,
    images,
    named,
    sgd,
    snapshot,
    traces_of_pruning,
    train,
)
from tests.surgery.support import Net, assert_computes_the_same, prune_and_shrink, widths

IMAGE = (4, 5, 5)


def conv_norm(*rest):
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), *rest)


def test_the_copy_is_ordinary_and_the_original_is_untouched():
    model, inputs = cnn(), images()[0][0]
    model.conv2.requires_grad_(False)
    nc.L1FilterPruner(model, default(0.5), dummy_input=inputs).compress()
    before = snapshot(model)
    small = nc.shrink(model, inputs).model

    assert [type(module) for module in small.modules()] == [type(m) for m in model.modules()]
    assert small.state_dict().keys() == before.keys()
    assert (small.training, small.bn2.num_features, traces_of_pruning(small)) == (True, 8, [])
    assert (small.conv1.weight.requires_grad, small.conv2.weight.requires_grad) == (True, False)
    train(small, sgd(small), images())
    assert_same(snapshot(pickle.loads(pickle.dumps(small))), snapshot(small))
    assert_same(snapshot(model), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_dtype(dtype):
    model, inputs = cnn().to(dtype), images()[0][0].to(dtype)
    small = nc.shrink(
        nc.L1FilterPruner(model, default(0.5), dummy_input=inputs).compress(), inputs
    ).model
    assert widths(small) == [(4, 4), (4, 8), (8, 4)]
    assert {parameter.dtype for parameter in small.parameters()} == {dtype}


class TestWithoutCoupledMasks:
    """A cut filter still emits its BatchNorm's shift."""

    @pytest.mark.parametrize(
        ("rest", "new_keys"),
        [
            ([nn.Conv2d(8, 2, 3)], set()),
            ([nn.Conv2d(8, 2, 3, padding=1, padding_mode="reflect")], set()),
            ([nn.Conv2d(8, 2, 1, bias=False), nn.BatchNorm2d(2)], set()),
            ([nn.Conv2d(8, 2, 1, bias=False)], {"3.bias"}),
            ([nn.Flatten(), nn.Linear(72, 2)], set()),
        ],
    )
    def test_the_constant_is_folded_into_the_next_layer(self, rest, new_keys):
        model = conv_norm(*rest)
        small = prune_and_shrink(model, IMAGE, select=["0"], coupled=False).model
        assert small[0].out_channels == 4
        assert small.state_dict().keys() - model.state_dict().keys() == new_keys

    @pytest.mark.parametrize(("coupled", "width"), [(True, 4), (False, 8)])
    @pytest.mark.parametrize(
        "rest",
        [
            [nn.Conv2d(8, 2, 3, padding=1)],
            [nn.ZeroPad2d(1), nn.Conv2d(8, 2, 3)],
            [nn.ConvTranspose2d(8, 2, 3)],
        ],
    )
    def test_padding_keeps_the_channel_with_a_remedy(self, rest, coupled, width):
        model = conv_norm(*copy.deepcopy(rest))
        result = prune_and_shrink(model, IMAGE, select=["0"], coupled=coupled)
        assert result.model[0].out_channels == width
        assert ("padding" in str(result.report)) == ("dummy_input" in str(result.report)) != coupled

    def test_inexact_removes_it_and_warns_with_the_difference(self):
        model, inputs = conv_norm(nn.Conv2d(8, 2, 3, padding=1)), torch.randn(2, 4, 9, 9)
        prune_and_shrink(model, IMAGE, select=["0"], coupled=False)
        with pytest.warns(UserWarning, match="differ by up to"), torch.no_grad():
            result = nc.shrink(model, inputs, exact=False)
        with torch.no_grad():
            actual, expected = result.model(inputs), model(inputs)
        assert result.model[0].out_channels == 4
        assert result.report.difference == pytest.approx(zoo.relative_error(actual, expected))
        torch.testing.assert_close(actual[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1])

    def test_a_channel_that_a_residual_still_writes_to_stays(self):
        parts = {"a": nn.Linear(4, 6), "b": nn.Linear(4, 6), "head": nn.Linear(6, 2)}
        model = Net(lambda m, x: m.head((m.a(x) + m.b(x)).relu()), **parts)
        prune_and_shrink(model, (4,), select=["a"], coupled=False)
        result = nc.shrink(model, torch.zeros(1, 4))  # on which every channel looks constant
        assert result.model.a.out_features == 6
        assert "still writes to them" in str(result.report)

    def test_a_zero_gate_silences_its_partner(self):
        parts = {"gate": nn.Linear(4, 6), "up": nn.Linear(4, 6), "down": nn.Linear(6, 2)}
        model = Net(lambda m, x: m.down(m.gate(x).relu() * m.up(x)), **parts)
        assert (
            prune_and_shrink(model, (4,), select=["gate"], coupled=False).model.up.out_features == 3
        )

    def test_slim_masks_are_enough(self):
        model = conv_norm(nn.Conv2d(8, 2, 3, padding=1))
        result = prune_and_shrink(model, IMAGE, select=["1"], coupled=False, masker="slim")
        assert result.model[0].out_channels == 4

    @pytest.mark.parametrize(("layer", "dim"), [(0, 0), (2, 1)])
    def test_torchs_masks_do_too(self, layer, dim):
        model, inputs = (
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)),
            torch.randn(3, 4),
        )
        prune.ln_structured(model[layer], "weight", 0.5, n=1, dim=dim)
        assert "prune.remove" in str(nc.shrink(model, inputs).report)
        prune.remove(model[layer], "weight")
        small = nc.shrink(model, inputs).model
        assert widths(small) == [(4, 3), (3, 2)]
        assert_computes_the_same(small, model, inputs)


def test_scales_that_start_at_zero_are_no_cut():
    import timm

    model = timm.create_model("resnet18")
    assert not model.layer1[0].bn2.weight.any()
    assert_same(snapshot(nc.shrink(model, torch.randn(1, 3, 32, 32)).model), snapshot(model))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 20, 5), nn.Conv2d(20, 50, 5)
        self.fc1, self.fc2 = nn.Linear(800, 500), nn.Linear(500, 10)

    def forward(self, x):
        x = torch.max_pool2d(self.conv2(torch.max_pool2d(self.conv1(x), 2)), 2)
        return self.fc2(self.fc1(x.view(-1, 800)).relu())


def test_a_literal_size_keeps_its_group_and_is_named():
    with pytest.warns(UserWarning, match="'net.conv2' stay"):
        result = prune_and_shrink(named(net=LeNet()), (1, 28, 28))
    assert widths(result.model) == [(1, 10), (10, 50), (800, 250), (250, 10)]
    note = result.report.groups[1].note
    assert "'net', a LeNet (test_shrink.py:" in note
    assert "x.flatten(1)" in note


def test_a_wrong_cut_that_the_output_would_hide_is_caught():
    def forward(m, x):
        hidden = m.a(x)
        return m.c(x) + 1e-9 * m.b(hidden / hidden.shape[1])

    model = Net(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 2), c=nn.Linear(4, 2))
    with pytest.warns(UserWarning, match="'a' stay"):
        result = prune_and_shrink(model, (4,))
    assert result.model.a.out_features == 6
    assert "the output of 'b' would change" in str(result.report)


def test_a_size_attribute_that_the_maths_needs_is_left_alone():
    def forward(m, x):
        return m.b(m.a(x) / m.hidden_dim)

    model = Net(forward, hidden_dim=6, a=nn.Linear(4, 6), b=nn.Linear(6, 2))
    small = prune_and_shrink(model, (4,)).model
    assert (small.a.out_features, small.hidden_dim) == (3, 6)


class TestModelSpeedup:
    @pytest.fixture
    def masked(self, tmp_path):
        model = zoo.enliven(cnn(), images()[0][0])
        pruner = nc.L1FilterPruner(model, [CONVS | {"sparsity": 0.5}], dummy_input=images()[0][0])
        pruner.compress()
        pruner.export_model(tmp_path / "model.pt", tmp_path / "masks.pt")
        return model

    def test_shrinks_in_place_and_the_old_optimizer_refuses(self, masked, tmp_path):
        inputs, reference, optimizer = images()[0][0], copy.deepcopy(masked), sgd(masked)
        assert nc.ModelSpeedup(masked, inputs, tmp_path / "masks.pt").speedup_model() is masked
        assert (widths(masked), traces_of_pruning(masked)) == ([(4, 4), (4, 8), (8, 4)], [])
        assert_computes_the_same(masked, reference, inputs)
        with pytest.raises(RuntimeError, match="make a new one"):
            train(masked, optimizer, images())
        train(masked, sgd(masked), images())

    def test_reads_nnis_uncoupled_masks_into_a_dense_model(self, tmp_path):
        model, kept = zoo.enliven(cnn(), images()[0][0]), torch.tensor([0.0, 1] * 4)
        weight_mask = kept.view(8, 1, 1, 1).expand(8, 4, 3, 3)
        torch.save({"conv1": {"weight": weight_mask, "bias": None}}, tmp_path / "masks.pt")
        with pytest.warns(UserWarning, match="isn't exact"):
            nc.ModelSpeedup(model, images()[0][0], tmp_path / "masks.pt", "cpu").speedup_model()
        assert widths(model)[:2] == [(4, 4), (4, 16)]

    def test_a_failure_leaves_the_model_as_it_was(self, masked, tmp_path):
        model = cnn()
        before = snapshot(model)
        with pytest.raises(nc.ConfigError, match="fails on dummy_input"):
            nc.ModelSpeedup(model, torch.randn(3), tmp_path / "masks.pt").speedup_model()
        assert_same(snapshot(model), before)


@pytest.mark.parametrize(
    "use",
    [
        nc.finalize,
        lambda model: nc.profile(model, torch.ones(1, 8)),
        lambda model: nc.shrink(model, torch.ones(1, 8)),
        lambda model: nc.recover(model, [torch.ones(1, 8)]),
        lambda model: nc.save(model, "unused"),
        lambda model: nc.LevelPruner(model, []),
    ],
)
def test_a_result_in_place_of_its_model_is_explained(use):
    with pytest.raises(nc.ConfigError, match="model is a Result, .* pass its .model"):
        use(nc.shrink(nn.Linear(8, 2), torch.ones(1, 8)))
