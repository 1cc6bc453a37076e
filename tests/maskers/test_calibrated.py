"""The maths of the maskers that work from unlabelled batches."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import nni_compress as nc
from nni_compress.maskers.calibrated import refit
from nni_compress.solvers.ridge import validated_ridge
from tests import zoo
from tests.support import assert_same, cnn, default, fc, linear, mlp, named, snapshot, zeros
from tests.surgery.support import Net, assert_computes_the_same, widths

ALL = ["wanda", "sparsegpt", "refit", "refit_filter"]


def correlated(*shape, dim=-1):
    x = torch.randn(shape).movedim(dim, -1)
    return (x @ (torch.eye(x.shape[-1]) + torch.randn(x.shape[-1], x.shape[-1]) / 2) + 1).movedim(
        -1, dim
    )


def pruned(model, config, masker, batches, **arguments):
    dummy_input = batches[0] if masker == "refit_filter" else None
    pruner = nc.OneshotPruner(
        copy.deepcopy(model), config, masker, dummy_input=dummy_input, **arguments
    )
    return pruner.compress(batches)


@torch.no_grad()
def error(model, dense, inputs):
    return float((zoo.run(model, inputs) - zoo.run(dense, inputs)).square().mean())


def least_squares(inputs, targets):
    """Weights, then the bias."""
    ones = torch.ones(len(inputs), 1)
    return torch.linalg.lstsq(
        torch.cat([inputs, ones], 1).double(), targets.double()
    ).solution.float()


def test_wanda_ranks_weight_times_input_norm_within_rows():
    model = pruned(linear([[1, 2], [30, 40]]), fc(0.5), "wanda", [torch.tensor([[3, 1.0], [4, 0]])])
    assert model.fc.weight.tolist() == [[1, 0], [30, 0]]


@pytest.mark.parametrize("pattern", [None, "2:4"])
def test_sparsegpt_equals_the_surgeons_update_one_column_at_a_time(pattern):
    dense, x = linear(torch.randn(6, 160)), correlated(900, 160)
    model = pruned(dense, fc(pattern=pattern) if pattern else fc(0.5), "sparsegpt", [x])
    fitted = x[113:]  # the first eighth is held out
    hessian = (fitted.T @ fitted).double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(160)
    inverses = [hessian[j:, j:].inverse() for j in range(160)]
    weight, kept, every = (
        dense.fc.weight.detach().double(),
        torch.ones(6, 160),
        4 if pattern else 128,
    )
    for j, inverse in enumerate(inverses):
        if j % every == 0:
            costs = weight[:, j : j + every] ** 2 / torch.stack(
                [h[0, 0] for h in inverses[j : j + every]]
            )
            kept[:, j : j + every] = costs > (
                costs.median(1, True)[0] if pattern else costs.median()
            )
        weight[:, j:] -= (weight[:, j] * (1 - kept[:, j]) / inverse[0, 0])[:, None] * inverse[0]
    assert torch.equal(model.fc.weight != 0, kept.bool())
    torch.testing.assert_close(model.fc.weight.double(), weight, atol=2e-3, rtol=0)


def test_refit_is_the_least_squares_answer_for_its_mask():
    dense, x = linear(torch.randn(4, 8), torch.randn(4)), correlated(20_000, 8)
    layer = pruned(dense, fc(0.5), "refit", list(x.split(999))).fc
    assert zeros(layer.weight) == 16
    for row, bias, target in zip(layer.weight, layer.bias, dense(x).T, strict=True):
        expected = least_squares(x[:, row != 0], target[:, None]).flatten()
        torch.testing.assert_close(
            torch.cat([row[row != 0], bias[None]]), expected, atol=2e-3, rtol=2e-3
        )


def test_refit_filter_is_the_least_squares_answer_for_its_channels():
    dense, x = mlp(), torch.randn(20_000, 8)
    model = pruned(dense, default(0.5), "refit_filter", [x])
    kept = model.fc1.weight.any(1)
    expected = least_squares(dense[:2](x)[:, kept], dense(x))
    actual = torch.cat([model.fc2.weight[:, kept].T, model.fc2.bias[None]])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_duplicated_channels_are_removed_at_no_cost():
    dense, x = (
        named(fc1=nn.Linear(8, 96), relu=nn.ReLU(), fc2=nn.Linear(96, 4)),
        torch.randn(2000, 8),
    )
    for tensor in (dense.fc1.weight, dense.fc1.bias):
        tensor.detach()[48:] = 3 * tensor.detach()[:48]
    small = nc.shrink(pruned(dense, default(0.5), "refit_filter", [x]), x[:2]).model
    assert widths(small) == [(8, 48), (48, 4)]
    assert_computes_the_same(small, dense, torch.randn(50, 8), 2e-3)


LAYERS = {
    "Conv1D": (lambda: Conv1D(6, 8), (40, 9, 8), -1),
    "strided": (lambda: nn.Conv1d(8, 6, 3, stride=2, dilation=2, padding=1), (40, 8, 30), 1),
    "grouped": (lambda: nn.Conv2d(8, 6, (2, 3), padding="same", groups=2), (40, 8, 5, 6), 1),
    "reflected": (
        lambda: nn.Conv3d(8, 4, 2, padding=1, padding_mode="reflect"),
        (40, 8, 3, 3, 3),
        1,
    ),
    "transposed": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2), (40, 8, 4, 4), 1),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "keys", [{"sparsity": 0.5}, {"pattern": "2:4"}, {"sparsity": 0.5, "block_shape": [1, 2]}]
)
def test_refitting_beats_magnitude_on_every_kind_of_layer(layer, keys):
    build, shape, dim = LAYERS[layer]
    dense, x = named(fc=build()), correlated(*shape, dim=dim)
    models = {name: pruned(dense, fc(**keys), name, [x]) for name in ("level", *ALL[:3])}
    errors = {name: error(model, dense, x) for name, model in models.items()}
    assert max(errors["refit"], errors["sparsegpt"]) < errors["level"]
    assert {zeros(model.fc.weight) for model in models.values()} == {dense.fc.weight.numel() // 2}


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "unet"])
@pytest.mark.parametrize("arguments", [{}, {"global_sort": True}])
def test_refit_filter_shrinks_exactly_and_beats_l1(name, arguments):
    dense = zoo.build(name)
    batches = [zoo.inputs_for(dense, batch=8, length=20, size=16) for _ in range(5)]
    zoo.enliven(dense, batches[0])
    model = pruned(dense, default(0.5), "refit_filter", batches, **arguments)
    result, inputs = nc.shrink(model, batches[0]), zoo.inputs_for(dense, 8, 20, 16)
    assert_computes_the_same(result.model, model, inputs, 1e-4)
    # Embeddings can't be cut, and are 42% of this GPT-2. Of the rest a bit more than half stays,
    # or two thirds if `global_sort` takes all its cuts from the feed-forward layers.
    fixed = sum(m.weight.numel() for m in dense.modules() if isinstance(m, nn.Embedding))
    share = (zoo.parameters(result.model) - fixed) / (zoo.parameters(dense) - fixed)
    assert share < (0.7 if arguments else 0.56)
    by_norm = nc.L1FilterPruner(copy.deepcopy(dense), default(0.5), dummy_input=inputs).compress()
    assert error(model, dense, inputs) < error(by_norm, dense, inputs)


def test_a_later_layer_makes_up_for_the_drift_of_its_shortcut():
    def forward(m, x):
        hidden = m.via(m.first(x))
        return hidden + m.second(x)

    dense = Net(forward, first=nn.Linear(8, 8), via=nn.Identity(), second=nn.Linear(8, 8))
    x = torch.randn(4000, 8)
    config = [{"op_names": ["first"], "sparsity": 0.5}]
    alone = pruned(dense, config, "refit", [x])
    both = pruned(dense, [*config, {"op_names": ["second"], "sparsity": 0.02}], "refit", [x])
    assert error(both, dense, x) < 0.3 * error(alone, dense, x)


def test_no_layer_ruins_itself_to_restore_a_few_huge_tokens():
    def forward(m, x):
        hidden = m.via(x + m.first(x) * (x[:, :1] > 2.5) * 1000)
        return hidden + m.second(x)

    dense = Net(forward, first=nn.Linear(8, 8), via=nn.Identity(), second=nn.Linear(8, 8))
    x = torch.randn(4000, 8)
    config = [{"op_names": ["first"], "sparsity": 0.9}, {"op_names": ["second"], "sparsity": 0.02}]
    assert error(pruned(dense, config, "refit", [x]), dense, x[x[:, 0] < 2.5]) < 0.1


def test_a_batch_norm_takes_the_place_of_a_missing_bias():
    dense = nn.Sequential(nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6)).eval()
    x = torch.randn(2000, 8) + 5
    model = pruned(dense, default(0.5), "refit", [x])
    fitted = x[250:]  # the first eighth is held out
    torch.testing.assert_close(model(fitted).mean(0), dense(fitted).mean(0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("masker", ALL)
class TestBadInput:
    def test_an_iterator_does_as_well_as_a_list(self, masker):
        dense, x = mlp(), torch.randn(90, 8)
        pruner = nc.OneshotPruner(
            copy.deepcopy(dense),
            default(0.5),
            masker,
            dummy_input=x,
            global_sort=masker == "refit_filter",
        )
        model = pruner.compress(iter(x.split(30)))
        expected = pruned(
            dense, default(0.5), masker, list(x.split(30)), global_sort=pruner.global_sort
        )
        assert_same(snapshot(model), snapshot(expected))

    @pytest.mark.filterwarnings("ignore:.*only . samples")
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize(
        "x",
        [
            torch.zeros(50, 8),
            torch.ones(50, 8) * 100,
            torch.arange(16.0).view(2, 8),
            torch.arange(50.0)[:, None] * torch.tensor([1.0, 1, 1, 1, 0, 0, 0, 0]),
        ],
        ids=["dead", "constant", "few", "singular"],
    )
    def test_degenerate_data_gives_sane_weights(self, masker, x, dtype):
        dense = mlp().to(dtype)
        model = pruned(dense, default(0.5), masker, [x.to(dtype)])
        assert zeros(model.fc1.weight) == 64
        for layer in (model.fc1, model.fc2):
            assert layer.weight.dtype == dtype
            assert layer.weight.abs().max() < 20
            assert layer.bias.isfinite().all()

    @pytest.mark.parametrize(
        ("batches", "message"),
        [([], "no batches"), ([torch.full((30, 8), torch.nan)], "'fc.' contain NaN")],
    )
    def test_useless_data_changes_nothing(self, masker, batches, message):
        model = mlp()
        before = snapshot(model)
        with pytest.raises(nc.ConfigError, match=message):
            nc.OneshotPruner(model, default(0.5), masker, dummy_input=torch.ones(1, 8)).compress(
                batches
            )
        assert_same(snapshot(model), before)


def test_dead_inputs_go_first():
    x = torch.randn(100, 4) * torch.tensor([1, 0, 1, 0])
    for masker in ALL[:3]:
        model = pruned(linear([[0.5, 2, 0.5, 2]]), fc(0.5), masker, [x])
        assert model.fc.weight.tolist() == [pytest.approx([0.5, 0, 0.5, 0], abs=1e-3)]


def test_too_few_samples_warn():
    with pytest.warns(UserWarning, match="'fc' has 8 inputs.*only 3 samples"):
        pruned(linear(torch.randn(2, 8)), fc(0.5), "refit", [torch.randn(3, 8)])


def test_refit_filter_needs_a_dummy_input():
    with pytest.raises(nc.ConfigError, match="pass dummy_input"):
        nc.OneshotPruner(cnn(), default(0.5), "refit_filter")


def test_a_tied_embedding_is_cut_but_not_refitted():
    dense = zoo.build("gpt2").eval()
    config = [{"op_names": ["lm_head"], "sparsity": 0.5}]
    weight = pruned(dense, config, "refit", [zoo.inputs_for(dense, 8, 20)]).lm_head.weight
    assert zeros(weight) == 3200
    assert_same(weight, dense.lm_head.weight * (weight != 0))


@pytest.mark.parametrize("projected", [False, True])
def test_a_convolution_before_a_relu_is_fitted_where_that_is_on(projected, monkeypatch):
    def forward(m, x):
        return (m.norm(m.b(m.a(x).relu())) + (m.skip(x) if projected else x)).relu()

    parts = {
        "a": nn.Conv2d(8, 32, 1),
        "b": nn.Conv2d(32, 8, 1, bias=False),
        "skip": nn.Conv2d(8, 8, 1),
    }
    dense, (x, fresh) = Net(forward, norm=nn.BatchNorm2d(8), **parts), torch.randn(2, 64, 8, 8, 8)
    zoo.enliven(dense, x).norm.bias.detach().fill_(-1)
    dense.norm.weight.detach()[::2] *= -1
    config = [{"op_names": ["a"], "sparsity": 0.75}]
    refined = pruned(dense, config, "refit_filter", [x])
    monkeypatch.setattr("nni_compress.solvers.rectified._STEPS", 0)
    assert error(refined, dense, fresh) < 0.9 * error(
        pruned(dense, config, "refit_filter", [x]), dense, fresh
    )


def test_with_few_positions_the_mean_after_the_relu_is_restored():
    def forward(m, x):
        return m.norm(m.b(m.a(x).relu())).relu()

    parts = {"a": nn.Conv2d(32, 64, 1), "b": nn.Conv2d(64, 16, 3, bias=False)}
    dense, (x, fresh) = Net(forward, norm=nn.BatchNorm2d(16), **parts), torch.randn(2, 32, 32, 7, 7)
    zoo.enliven(dense, x).norm.bias.detach().fill_(-0.5)
    dense.norm.weight.detach()[::2] *= -1
    small = pruned(dense, [{"op_names": ["a"], "sparsity": 0.75}], "refit_filter", x.split(8))
    with torch.no_grad():
        means = (each(x[4:]).mean((0, 2, 3)) for each in (small, dense))  # four are held out
        torch.testing.assert_close(*means, atol=0, rtol=0.01)
        assert small(fresh).mean() > 0.8 * dense(fresh).mean()


def test_the_token_that_a_model_reads_counts_most(monkeypatch):
    def forward(m, x):
        return m.b(m.a(x).relu())[:, 0]

    def tokens():
        """The first token has features of its own, and is too rare to count unweighted."""
        x = torch.randn(256, 60, 8)
        x[:, 0, :4], x[:, 1:, 4:] = 0, 0
        return x

    dense, x, fresh = Net(forward, a=nn.Linear(8, 64), b=nn.Linear(64, 10)), tokens(), tokens()
    config = [{"op_names": ["a"], "sparsity": 0.8}]
    weighted = pruned(dense, config, "refit_filter", x.split(64))
    monkeypatch.setattr("nni_compress.calibration.sequential.token_weights", lambda *_: {})
    plain = pruned(dense, config, "refit_filter", x.split(64))
    assert error(weighted, dense, fresh) < 0.8 * error(plain, dense, fresh)


@pytest.mark.parametrize(("signal", "noise", "low", "high"), [(0, 1, 1, 1e3), (1, 0.01, 0, 0.01)])
def test_the_validated_ridge_is_large_for_noise_and_small_for_signal(signal, noise, low, high):
    x, prior = torch.randn(1, 200, 50), torch.randn(1, 8, 50)
    y = x @ (prior + signal * torch.randn_like(prior)).mT + noise * torch.randn(1, 200, 8)
    whole, fold = ((x[:, :n].mT @ x[:, :n] / 200, y[:, :n].mT @ x[:, :n] / 200) for n in (200, 50))
    keep = torch.ones(1, 50, dtype=torch.bool)
    assert low < validated_ridge(*whole, prior, 0.1, keep, fold, torch.ones(1, 8), 1e-5) < high


def test_refit_takes_more_care_over_blocks(monkeypatch):
    dense, x = nn.Linear(128, 64), torch.randn(4096, 128) @ (torch.randn(128, 128) + torch.eye(128))

    def error():
        entry = {"op_types": ["Linear"], "sparsity": 0.8, "block_shape": [1, 4]}
        model = nc.OneshotPruner(copy.deepcopy(dense), [entry], "refit").compress([x])
        return (model(x) - dense(x)).square().mean()

    careful = error()
    monkeypatch.setattr(refit, "FOR_BLOCKS", refit.FOR_WEIGHTS)
    assert careful < 0.97 * error()
