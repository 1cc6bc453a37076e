"""A wrong cut is caught even where the example alone wouldn't show it."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import nni_compress as nc
from tests.support import default
from tests.surgery.support import Net, widths
from tests.zoo import relative_error


class Attention(nn.Module):
    """Its scores depend on a size, in a way that only several different tokens can show."""

    def __init__(self, kind, batch_dim=0, embedding=None):
        super().__init__()
        self.kind, self.batch_dim, self.num_heads, self.inner_dim = kind, batch_dim, 4, 32
        self.embedding = embedding or nn.Identity()
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        x = self.embedding(x).movedim(self.batch_dim, 0)
        shape = *x.shape[:2], self.num_heads, -1
        q, k, v = (layer(x).view(shape).transpose(1, 2) for layer in (self.q, self.k, self.v))
        scores = 16 * q @ k.mT * (self.inner_dim if self.kind == "scale" else 8) ** -0.5
        if self.kind == "slopes":
            slopes, places = torch.linspace(0, 4, self.num_heads), torch.arange(x.shape[1])
            scores = scores - slopes[:, None, None] * (places[:, None] - places).abs()
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


EXAMPLES = {
    "one token": ({}, torch.randn(2, 1, 32), torch.randn(2, 9, 32)),
    "one token, first": ({"batch_dim": 1}, torch.randn(1, 2, 32), torch.randn(9, 2, 32)),
    "one id": ({"embedding": nn.Embedding(9, 32)}, torch.zeros(1, 1).long(), torch.arange(9)[None]),
    "equal ids": (
        {"embedding": nn.Embedding(9, 32)},
        torch.ones(2, 6).long(),
        torch.arange(9)[None],
    ),
}


@pytest.mark.parametrize("kind", ["scale", "slopes"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_attention_is_checked_on_several_tokens(kind, example):
    settings, dummy_input, x = EXAMPLES[example]
    model = Attention(kind, **copy.deepcopy(settings))
    nc.L1FilterPruner(
        model, [{"op_names": ["q"], "sparsity": 0.5}], dummy_input=dummy_input
    ).compress()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        small = nc.shrink(model, dummy_input).model
    assert relative_error(small(x), model(x)) < 1e-5
    assert small.q.out_features == (16 if kind == "scale" else 32)


def test_a_single_token_that_cannot_be_lengthened_is_reported():
    model, x = Net(lambda m, x: m.a(x.view(2, 1, 32)), a=Attention("scale")), torch.randn(2, 1, 32)
    nc.L1FilterPruner(model, default(0.5), dummy_input=x).compress()
    with pytest.warns(UserWarning, match="one token"):
        nc.shrink(model, x)


@pytest.mark.parametrize(
    "rare", [lambda m, h: m.late(h), lambda m, h: m.early(h * h.shape[1])], ids=["fails", "differs"]
)
def test_auto_compress_is_checked_on_its_calibration_data(rare):
    def forward(m, x):
        hidden = m.second(m.first(x).relu()).relu()
        return m.early(hidden) if x.min() >= 0 else rare(m, hidden)

    layers = {"first": nn.Linear(8, 128), "second": nn.Linear(128, 32)}
    model = Net(forward, **layers, early=nn.Linear(32, 4), late=nn.Linear(32, 4))
    batches = [*torch.rand(5, 256, 8), torch.randn(256, 8)]
    result = nc.auto_compress(model, batches[0], batches, macs=0.6)
    assert "would" in result.report.pinned["second"]
    assert result.model.second.out_features == 32
    assert relative_error(result.model(batches[-1]), model(batches[-1])) < 0.3


class Block(nn.Module):
    calls = 0

    def __init__(self, is_rigid):
        super().__init__()
        self.is_rigid = is_rigid
        self.a, self.b, self.c = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 8)

    def forward(self, x):
        Block.calls += 1
        hidden = self.a(x).tanh()
        if self.is_rigid and hidden.shape[1] != 16:
            raise AssertionError
        return x + self.c(self.b(hidden).tanh())


def test_many_rigid_blocks_take_no_more_runs_than_a_few():
    runs = []
    for depth in (4, 40):
        model, x = nn.Sequential(*(Block(index % 2) for index in range(depth))), torch.randn(4, 8)
        nc.L1FilterPruner(model, default(0.5), dummy_input=x).compress()
        Block.calls = 0
        with pytest.warns(UserWarning, match="can't run without them"):
            result = nc.shrink(model, x)
        runs.append(Block.calls / depth)
        assert widths(result.model)[1::3] == [(8, 8), (16, 8)] * (depth // 2)
        assert "'1', a Block (test_checks.py:" in str(result.report)
        assert "would fail: AssertionError" in str(result.report)
    assert runs[1] <= runs[0] * 1.2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "norm",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
class TestComputedWeights:
    def build(self, norm):
        layers = nn.Conv1d(2, 32, 3), nn.ReLU(), norm(nn.Conv1d(32, 32, 3)), nn.ReLU()
        return nn.Sequential(*layers, norm(nn.ConvTranspose1d(32, 2, 1))).eval()

    def test_auto_compress_cuts_them_and_the_result_loads(self, norm, tmp_path):
        model, (*batches, x) = self.build(norm), torch.randn(9, 16, 2, 20)
        expected, keys = model(x), list(model.state_dict())
        result = nc.auto_compress(model, x, batches, macs=0.5)
        assert "'2', '4' were computed" in result.report.notes[0]
        assert relative_error(result.model(x), expected) < 0.5
        assert model(x).equal(expected)
        assert list(model.state_dict()) == keys
        nc.save(pickle.loads(pickle.dumps(result.model)), tmp_path / "small")
        assert nc.load(self.build(norm), tmp_path / "small")(x).equal(result.model(x))

    def test_shrink_folds_only_those_that_it_cuts(self, norm):
        model, x = self.build(norm), torch.randn(2, 2, 20)
        nc.L1FilterPruner(model, [{"op_names": ["0"], "sparsity": 0.5}]).compress()
        small = nc.shrink(model, x).model
        assert small.state_dict()["2.weight"].shape == (32, 16, 3)
        assert "4.weight" not in small.state_dict()
        assert relative_error(small(x), model(x)) < 1e-5


def test_rounding_that_grows_with_depth_does_not_stop_a_cut_in_bfloat16():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.Sigmoid(), nn.Linear(64, 64)) for _ in range(16))
    model, x = Net(lambda m, x: m.a(x), a=nn.Sequential(*blocks)), torch.randn(64, 64).bfloat16()
    for block in model.bfloat16().a:
        block[0].weight.data *= 60
    nc.L1FilterPruner(model, [{"op_names": ["a.*.0"], "sparsity": 0.5}]).compress()
    result = nc.shrink(model, x)
    assert {block[0].out_features for block in result.model.a} == {32}
    assert result.report.difference > 0.125
    assert result.report.difference == pytest.approx(
        relative_error(result.model(x), model(x)), 0.02
    )


def test_a_cut_that_changes_outputs_by_a_twentieth_is_caught_in_bfloat16():
    layers = {"a": nn.Linear(8, 32), "b": nn.Linear(32, 4, bias=False)}
    model = Net(lambda m, x: m.b((y := m.a(x)) * y.shape[-1] ** 0.08), **layers).bfloat16()
    x = torch.randn(16, 8).bfloat16()
    nc.L1FilterPruner(model, [{"op_names": ["a"], "sparsity": 0.5}], dummy_input=x).compress()
    with pytest.warns(UserWarning, match="stay"):
        assert nc.shrink(model, x).model.a.out_features == 32
