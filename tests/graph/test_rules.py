"""How far each kind of operation lets channels be cut. Every case also checks the result."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import nni_compress as nc
from tests.support import assert_same, snapshot, traces_of_pruning
from tests.surgery.support import Net, assert_computes_the_same, prune_and_shrink, widths

IMAGE, SEQUENCE = (3, 8, 8), (5, 32)


def conv(inputs, outputs, size=1, **arguments):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **arguments)


def between(middle, channels=8, **parts):
    """Eight channels go into a function, and `channels` come out of it."""
    return Net(
        lambda m, x: m.last(middle(m, m.first(x))),
        first=conv(3, 8),
        **parts,
        last=conv(channels, 2),
    )


def layer_between(layer, channels=8):
    return between(lambda m, x: m.layer(x), channels, layer=layer)


def shuffle(x):
    batch, channels, height, width = x.shape
    grid = x.view(batch, 2, channels // 2, height, width)
    return grid.transpose(1, 2).reshape(batch, channels, height, width)


def scaled_by(shape, use):
    return between(lambda m, x: use(x, m.scale), scale=nn.Parameter(torch.rand(shape) + 0.5))


ROWS = torch.tensor([0, 0, 1, 5, 2, 7, 7, 3])


def row_by_row(x):
    result = torch.zeros(x.shape)
    for index in range(len(x)):
        result[torch.tensor([index])] = x[index : index + 1].relu()
    return result


def scattered(x, scatter):
    return scatter(x.new_zeros(x.shape), 2, ROWS[:, None].expand_as(x), x)


# Each case: the model, and how many channels its last layer reads afterwards.
CUT = {
    "unflatten with -1": (
        lambda: between(lambda m, x: m.u(x).flatten(1, 2), u=nn.Unflatten(1, (-1, 2))),
        4,
    ),
    "rows written into zeros": (lambda: between(lambda m, x: row_by_row(x)), 4),
    "scatter in place": (lambda: between(lambda m, x: scattered(x, Tensor.scatter_add_)), 4),
    "scatter": (lambda: between(lambda m, x: scattered(x, torch.scatter_add)), 4),
    "gather": (lambda: between(lambda m, x: x.gather(2, (ROWS[:, None]).expand(x.shape))), 4),
    "index_add in place": (
        lambda: between(
            lambda m, x: x.new_zeros(x.shape).index_add_(2, ROWS, x.index_select(2, ROWS))
        ),
        4,
    ),
    "residual": (lambda: between(lambda m, x: x + m.a(x).relu(), a=conv(8, 8, 3)), 4),
    "in place": (lambda: between(lambda m, x: m.a(x).add_(x).relu_(), a=conv(8, 8)), 4),
    "concatenation": (lambda: between(lambda m, x: torch.cat([x, m.a(x)], 1), 12, a=conv(8, 4)), 6),
    "joined to itself": (lambda: between(lambda m, x: torch.cat([x, -x], dim=-3), 16), 8),
    "stack": (lambda: between(lambda m, x: torch.stack([x, m.a(x)], 1).sum(1), a=conv(8, 8)), 4),
    "gate from chunk": (lambda: between(lambda m, x: torch.mul(*x.chunk(2, 1)), 4), 2),
    "glu": (lambda: layer_between(nn.GLU(1), 4), 2),
    "swapped halves": (lambda: between(lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1)), 4),
    "split by attribute": (
        lambda: between(lambda m, x: torch.cat(x.split(m.half_, 1)[::-1], 1), half_=4),
        4,
    ),
    "split by a list": (
        lambda: between(
            lambda m, x: m.a(x.split(m.sizes, 1)[0]) + m.b(x.split(m.sizes, 1)[1]),
            sizes=[4, 4],
            a=conv(4, 8),
            b=conv(4, 8),
        ),
        4,
    ),
    "split by a formula": (
        lambda: between(lambda m, x: torch.cat(x.split(m.width // 2, 1)[::-1], 1), width=8),
        4,
    ),
    "Unflatten": (
        lambda: layer_between(
            nn.Sequential(nn.Flatten(), nn.Unflatten(1, (8, 4, 16)), nn.MaxPool2d(1))
        ),
        4,
    ),
    "sorted positions": (lambda: between(lambda m, x: x.sort(2)[0].topk(3).values), 4),
    "summed by index": (
        lambda: between(lambda m, x: torch.zeros_like(x).index_add_(2, torch.arange(8) // 2, x)),
        4,
    ),
    "shuffle": (lambda: between(lambda m, x: shuffle(x)), 4),
    "ChannelShuffle": (lambda: layer_between(nn.ChannelShuffle(2)), 4),
    "PixelShuffle": (lambda: layer_between(nn.PixelShuffle(2), 2), 1),
    "PixelUnshuffle": (lambda: layer_between(nn.PixelUnshuffle(2), 32), 16),
    "depthwise": (lambda: layer_between(conv(8, 8, 3, groups=8)), 4),
    "depthwise, transposed": (lambda: layer_between(nn.ConvTranspose2d(8, 16, 2, groups=8), 16), 8),
    "grouped, transposed": (lambda: layer_between(nn.ConvTranspose2d(8, 12, 2, groups=2), 12), 6),
    "squeeze-excite": (
        lambda: between(
            lambda m, x: x * m.b(m.a(x.mean((2, 3)))).sigmoid()[:, :, None, None],
            a=nn.Linear(8, 4),
            b=nn.Linear(4, 8),
        ),
        4,
    ),
    "spatial gate": (lambda: between(lambda m, x: x * m.a(x).sigmoid(), a=conv(8, 1)), 4),
    "layer scale": (lambda: scaled_by((8, 1, 1), torch.mul), 4),
    "reshaped divisor": (lambda: scaled_by(8, lambda x, s: x / s.view(1, -1, 1, 1)), 4),
    "position table": (lambda: scaled_by((1, 8, 8, 8), torch.add), 4),
    "PReLU": (lambda: layer_between(nn.PReLU(8)), 4),
    "BatchNorm": (lambda: layer_between(nn.BatchNorm2d(8, affine=False)), 4),
    "InstanceNorm": (lambda: layer_between(nn.InstanceNorm2d(8, affine=True)), 4),
    "GroupNorm": (lambda: layer_between(nn.GroupNorm(4, 8)), 4),
    "called twice": (lambda: between(lambda m, x: m.a(m.a(x).relu()), a=conv(8, 8)), 4),
    "permuted": (
        lambda: between(
            lambda m, x: m.a(x.permute(0, 2, 3, 1)).movedim(-1, 1), 6, a=nn.Linear(8, 6)
        ),
        3,
    ),
    "spatial work": (
        lambda: between(
            lambda m, x: F.interpolate(F.pad(x, [1, 2]), scale_factor=2).flip(-1)[..., ::2, 1:]
        ),
        4,
    ),
    "softmax over positions": (
        lambda: between(lambda m, x: x.flatten(2).softmax(-1).view_as(x)),
        4,
    ),
}
# Each case: the model, and what the report says.
PINNED = {
    "softmax": (lambda: layer_between(nn.Softmax(1)), "softmax in 'layer' reduces"),
    "mean": (lambda: between(lambda m, x: x - x.mean(1, keepdim=True)), "reduces over"),
    "LayerNorm": (lambda: layer_between(nn.LayerNorm([8, 8, 8])), "LayerNorm 'layer' spans"),
    "RMSNorm": (lambda: layer_between(nn.RMSNorm([8, 8, 8])), "RMSNorm 'layer' spans"),
    "one group": (lambda: layer_between(nn.GroupNorm(1, 8)), "GroupNorm 'layer' spans"),
    "slice": (lambda: between(lambda m, x: x[:, :5], 5), "by position"),
    "unknown": (lambda: between(lambda m, x: torch.fft.fft2(x).real), "no rule for fft_fft2"),
    "via numpy": (lambda: between(lambda m, x: x + float(x.detach().numpy().max()) * 0), "numpy"),
    "constant": (lambda: between(lambda m, x: x * torch.arange(8).view(8, 1, 1)), "fixed size"),
    "weight read": (lambda: between(lambda m, x: x + m.first.weight.sum()), "sum"),
}


@pytest.mark.parametrize("case", CUT)
def test_channels_are_cut_through(case, tmp_path):
    build, expected = CUT[case]
    result = prune_and_shrink(build(), IMAGE)
    assert result.model.last.in_channels == expected
    assert " would " not in str(result.report)
    nc.save(result.model, tmp_path / "model")
    assert_computes_the_same(
        nc.load(build(), tmp_path / "model"), result.model, torch.randn(2, *IMAGE)
    )


@pytest.mark.parametrize("case", PINNED)
def test_channels_are_pinned_by(case):
    build, reason = PINNED[case]
    model = build()
    result = prune_and_shrink(model, IMAGE)
    assert result.model.first.out_channels == 8
    assert model.first.weight.all()
    assert reason in result.report.groups[0].note


def test_inputs_and_outputs_keep_their_width():
    model = Net(lambda m, x: m.b(m.a(x) + x), a=nn.Linear(5, 5), b=nn.Linear(5, 7))
    assert widths(prune_and_shrink(model, (5,)).model) == [(5, 5), (5, 7)]
    assert widths(prune_and_shrink(nn.Linear(5, 7), (5,)).model) == [(5, 7)]


def test_an_output_inside_any_object_is_found():
    class Box:
        def __init__(self, content):
            self.content = content

    def forward(m, x):
        return {"logits": m.b(hidden := m.a(x)), "more": [Box(hidden)]}

    model = Net(forward, a=nn.Linear(5, 6), b=nn.Linear(6, 2))
    assert widths(prune_and_shrink(model, (5,)).model) == [(5, 6), (6, 2)]


def test_a_last_layer_of_one_channel_is_not_depthwise():
    model = nn.Sequential(conv(3, 16), conv(16, 8), conv(8, 1))
    assert widths(prune_and_shrink(model, IMAGE).model) == [(3, 8), (8, 4), (4, 1)]


@pytest.mark.parametrize(
    ("inputs", "groups", "expected"), [(8, 8, (6, 12, 6)), (16, 4, (12, 12, 4))]
)
def test_grouped_convolutions_stay_valid(inputs, groups, expected):
    model = nn.Sequential(conv(3, inputs), conv(inputs, 16, 3, groups=groups), conv(16, 2))
    layer = prune_and_shrink(model, IMAGE, 0.3).model[1]
    assert (layer.in_channels, layer.out_channels, layer.groups) == expected


def test_each_group_of_a_convolution_keeps_its_own_best_filters():
    model = nn.Sequential(conv(3, 4), conv(4, 4, groups=2), conv(4, 2))
    model[0].weight.detach().copy_(torch.tensor([9, 1, 2, 3.0]).view(4, 1, 1, 1))
    small = prune_and_shrink(model, IMAGE, select=["0"]).model
    assert small[0].weight[:, 0].flatten().tolist() == [9, 3]


def test_a_transposed_convolution_loses_outputs():
    model = nn.Sequential(nn.ConvTranspose2d(6, 10, 2, 2), conv(10, 2))
    assert widths(prune_and_shrink(model, (6, 4, 4)).model)[0] == (6, 5)


def test_flattening_repeats_each_channel():
    model = nn.Sequential(conv(3, 6), nn.Flatten(), nn.BatchNorm1d(384), nn.Linear(384, 2))
    assert widths(prune_and_shrink(model, IMAGE).model) == [(3, 3), (192, 2)]


def test_tied_weights_stay_tied():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    model[2].weight = model[1].weight
    small = prune_and_shrink(model, (6,)).model
    assert widths(small) == [(6, 3), (3, 3), (3, 3), (3, 6)]
    assert small[2].weight is small[1].weight


def test_a_branch_that_only_training_takes_is_cut_too():
    def forward(m, x):
        hidden = m.a(x)
        return (m.b(hidden), m.aux(hidden)) if m.training else m.b(hidden)

    model = Net(forward, a=nn.Linear(5, 6), b=nn.Linear(6, 2), aux=nn.Linear(6, 4))
    small = prune_and_shrink(model, (5,)).model
    assert small.train()(torch.randn(3, 5))[1].shape == (3, 4)
    assert small.aux.in_features == 3


def test_a_layer_that_is_never_reached_is_left_and_named():
    model = Net(
        lambda m, x: m.b(m.a(x)), a=nn.Linear(5, 6), b=nn.Linear(6, 2), spare=nn.Linear(6, 6)
    )
    assert "didn't reach 'spare'" in str(prune_and_shrink(model, (5,)).report)
    assert model.spare.weight.all()


class TestRecurrent:
    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
    @pytest.mark.parametrize("both_ways", [False, True])
    def test_two_layers_shrink(self, kind, both_ways):
        rnn = kind(32, 12, 2, batch_first=True, bidirectional=both_ways)
        model = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=nn.Linear(12 << both_ways, 2))
        small = prune_and_shrink(model, SEQUENCE).model
        assert (small.rnn.hidden_size, small.head.in_features) == (6, 6 << both_ways)

    def test_an_own_initial_state_and_the_final_state(self):
        def forward(m, x):
            start = torch.zeros(m.depth, len(x), m.width)
            packed = nn.utils.rnn.pack_padded_sequence(m.a(x), [4] * len(x), batch_first=True)
            return m.head(m.rnn(packed, (start, start))[1][0][-1])

        parts = {"a": nn.Linear(32, 8), "rnn": nn.LSTM(8, 12, 2), "head": nn.Linear(12, 2)}
        small = prune_and_shrink(Net(forward, depth=2, width=12, **parts), SEQUENCE).model
        assert (small.rnn.input_size, small.rnn.hidden_size, small.width) == (4, 6, 6)

    def test_a_cell(self):
        def forward(m, x):
            return m.head(m.cell(x[:, 1], m.cell(x[:, 0]))[0])

        model = Net(forward, cell=nn.LSTMCell(32, 12), head=nn.Linear(12, 2))
        assert prune_and_shrink(model, SEQUENCE, select=["cell"]).model.cell.hidden_size == 6


class Attention(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.h, self.head_dim, self.embed_dim, self.mix = 4, 8, 32, mix
        self.qkv, self.proj = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(x).view(batch, length, 3, self.h, self.head_dim).permute(2, 0, 3, 1, 4)
        return self.proj(self.mix(*qkv).transpose(1, 2).flatten(2))


def by_bmm(q, k, v):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1)).view(q.shape)


class TestAttention:
    @pytest.mark.parametrize("coupled", [True, False])
    @pytest.mark.parametrize(
        "mix",
        [
            F.scaled_dot_product_attention,
            lambda q, k, v: (q @ k.transpose(-1, -2)).softmax(-1) @ v,
            lambda q, k, v: torch.einsum(
                "...ij,...jd->...id", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v
            ),
            by_bmm,
        ],
    )
    def test_a_fused_projection_loses_a_whole_head(self, mix, coupled):
        model = Attention(mix)
        model.qkv.weight.detach().view(3, 4, 8, 32)[:, 1] *= 0.01
        result = prune_and_shrink(model, SEQUENCE, 0.25, select=["qkv"], coupled=coupled)
        small = result.model
        assert (small.qkv.out_features, small.h, small.head_dim, small.embed_dim) == (72, 3, 8, 32)
        assert str(result.report).splitlines()[2].split() == ["qkv", "heads", "4", "3"]

    @pytest.mark.parametrize("batch_first", [False, True])
    @pytest.mark.parametrize("key_width", [32, 20])
    def test_torchs_own_layer_takes_every_argument_afterwards(self, batch_first, key_width):
        def forward(m, x):
            return m.attention(x, x[..., :key_width], x[..., :key_width])[0]

        layer = nn.MultiheadAttention(
            32, 4, kdim=key_width, vdim=key_width, batch_first=batch_first
        )
        small = prune_and_shrink(Net(forward, attention=layer), SEQUENCE).model.attention
        assert isinstance(small, nn.MultiheadAttention)
        assert (small.num_heads, small.head_dim, small.embed_dim) == (2, 8, 32)

        query, key = torch.randn(3, 3, 32), torch.randn(3, 3, key_width)
        causal = torch.ones(3, 3, dtype=torch.bool).triu(1)
        for inputs, arguments in [
            ((query[0], key[0], key[0]), {}),
            ((query, key, key), {"attn_mask": causal, "is_causal": True, "need_weights": False}),
            ((query, key, key), {"key_padding_mask": causal, "attn_mask": causal}),
        ]:
            actual, expected = small(*inputs, **arguments), layer(*inputs, **arguments)
            torch.testing.assert_close(actual[0], expected[0])
            assert actual[1] is None or actual[1].shape == expected[1].shape

    def test_heads_stay_if_their_averaged_weights_are_used(self):
        model = Net(lambda m, x: m.a(x, x, x)[1], a=nn.MultiheadAttention(32, 4, batch_first=True))
        result = prune_and_shrink(model, SEQUENCE)
        assert result.model.a.num_heads == 4
        assert "attention weights of 'a' are used" in str(result.report)

    def test_torchs_transformer_shrinks_twice_and_takes_padding(self):
        model = nn.Transformer(32, 4, 1, 1, 64, dropout=0, batch_first=True).eval()
        inputs = torch.randn(2, 5, 32), torch.randn(2, 3, 32)
        padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        for heads in (2, 1):
            config = [{"op_types": ["default"], "sparsity": 0.5}]
            masked = nc.L1FilterPruner(model, config, dummy_input=inputs).compress()
            model = nc.shrink(masked, inputs).model
            layer = model.decoder.layers[0]
            assert (layer.multihead_attn.num_heads, layer.linear1.out_features) == (
                heads,
                16 * heads,
            )
            with torch.no_grad():
                torch.testing.assert_close(model(*inputs, **masks), masked(*inputs, **masks))


@torch.library.custom_op("tests::smooth", mutates_args=())
def smooth(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(-1)


class Opaque(nn.Module):
    """A linear layer with a gain on its inputs, written so that no built-in rule covers it."""

    def __init__(self):
        super().__init__()
        self.width = 8
        self.kernel, self.gain = nn.Parameter(torch.randn(6, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return torch.inner(x.view(-1, self.width) * self.gain, self.kernel)


class TestOwnRules:
    def test_for_an_operation(self):
        assert prune_and_shrink(between(lambda m, x: smooth(x)), IMAGE).model.last.in_channels == 8
        nc.register_rule(smooth)(lambda call: call.passes(call.args[0], fixed=[-1]))
        assert prune_and_shrink(between(lambda m, x: smooth(x)), IMAGE).model.last.in_channels == 4

    def test_for_a_layer(self):
        @nc.register_rule(Opaque)
        def _(call):
            layer, (x,) = call.module, call.args
            call.follows(layer.gain, axis=0, tensor=x, dim=-1)
            call.consumes(x, dim=-1, weight=layer.kernel, axis=1)
            call.produces(dim=-1, weight=layer.kernel, axis=0)
            call.sized_by("width", weight=layer.kernel, axis=1)

        model, x = nn.Sequential(nn.Linear(5, 8), Opaque(), nn.Linear(6, 2)), torch.randn(4, 5)
        config = [{"tensor_fqn": ["0.weight", "1.kernel"], "sparsity": 0.5}]
        small = nc.shrink(nc.L1FilterPruner(model, config, dummy_input=x).compress(), x).model
        assert (small[1].kernel.shape, len(small[1].gain), small[1].width) == ((3, 4), 4, 4)
        assert_computes_the_same(small, model, x)

    def test_what_a_trace_cannot_see_is_refused(self):
        with pytest.raises(nc.ConfigError, match="can't see calls"):
            nc.register_rule(shuffle)


def test_tracing_leaves_the_model_and_the_random_state_alone():
    def forward(m, x):
        m.calls += 1
        m.seen += 1
        return m.body(x.mul_(2) + torch.rand(1))

    model = Net(forward, calls=0, body=nn.Sequential(conv(3, 4), nn.BatchNorm2d(4), conv(4, 2)))
    model.register_buffer("seen", torch.zeros(1))
    model.body[0].eval()
    inputs = torch.ones(2, *IMAGE)
    before, state = snapshot(model), torch.get_rng_state()
    nc.L1FilterPruner(model, [{"op_types": ["default"], "sparsity": 0.5}], dummy_input=inputs)
    assert_same((snapshot(model), torch.get_rng_state()), (before, state))
    assert (model.calls, type(model.body[0].groups), inputs.max()) == (0, int, 1)
    assert [module.training for module in model.body] == [False, True, True]
    assert traces_of_pruning(model) == []


class Noisy(nn.Module):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.a, self.b = noise, nn.Linear(5, 6), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.a(x)
        return self.b(hidden + self.noise(hidden) if self.training else hidden)


@pytest.mark.parametrize(("noise", "width"), [(torch.randn_like, 3), (lambda _: torch.randn(6), 6)])
def test_what_only_training_does_is_taken_into_account(noise, width):
    small = prune_and_shrink(Noisy(noise), (5,)).model
    assert small.a.out_features == width
    assert small.train()(torch.randn(3, 5)).shape == (3, 2)


def test_a_packed_sequence_without_an_initial_state():
    def forward(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [4] * len(x), batch_first=True)
        return m.head(m.rnn(packed)[1][-1])

    model = Net(forward, rnn=nn.GRU(32, 12), head=nn.Linear(12, 2))
    assert prune_and_shrink(model, SEQUENCE).model.rnn.hidden_size == 6


def test_a_rule_that_fails_is_blamed_and_not_the_model():
    class Odd(nn.ReLU):
        pass

    nc.register_rule(Odd)(lambda call: call.args[1])
    with pytest.raises(nc.ConfigError, match="the rule for Odd in 'layer' failed"):
        prune_and_shrink(layer_between(Odd()), IMAGE)
