"""Networks assembled at random from the supported blocks shrink, and compute what they did."""

import random

import pytest
import torch
from torch import nn

import nni_compress as nc
from tests import zoo
from tests.surgery.support import Net, assert_computes_the_same


def conv(inputs, outputs, rng, groups=1):
    size = rng.choice([1, 3])
    return nn.Conv2d(
        inputs, outputs, size, padding=size // 2, groups=groups, bias=rng.random() < 0.5
    )


def attention(m, x):
    tokens = x.flatten(2).transpose(1, 2)
    mixed = m.attention(tokens, tokens, tokens, need_weights=False)[0]
    return mixed.transpose(1, 2).unflatten(2, x.shape[2:])


def recurrence(m, x):
    return m.rnn(x.flatten(2).mT)[0].mT.unflatten(2, x.shape[2:])


def block(rng, inputs, outputs, depth):
    """A random module from `inputs` to `outputs` channels, both multiples of 8."""

    def inner(a, b):
        return block(rng, a, b, depth - 1)

    def after_conv(*layers):
        return nn.Sequential(conv(inputs, outputs, rng), *layers)

    middle = rng.choice([8, 16])
    leaves = [
        lambda: after_conv(nn.BatchNorm2d(outputs), nn.LeakyReLU(inplace=True)),
        lambda: after_conv(nn.GroupNorm(4, outputs), nn.GELU()),
        lambda: after_conv(nn.PReLU(outputs)),
        lambda: after_conv(conv(outputs, outputs, rng, groups=outputs), nn.Sigmoid()),
        lambda: after_conv(nn.ChannelShuffle(2)),
        lambda: after_conv(
            Net(lambda m, x: x * m.scale, scale=nn.Parameter(torch.ones(outputs, 1, 1)))
        ),
        lambda: conv(inputs, outputs, rng, groups=rng.choice([2, 4])),
        lambda: nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 2, 2), nn.MaxPool2d(2)),
        lambda: nn.Sequential(conv(inputs, 4 * outputs, rng), nn.PixelShuffle(2), nn.AvgPool2d(2)),
        lambda: after_conv(
            Net(attention, attention=nn.MultiheadAttention(outputs, 4, batch_first=True))
        ),
        lambda: Net(
            recurrence, rnn=nn.GRU(inputs, outputs // 2, batch_first=True, bidirectional=True)
        ),
    ]
    branches = [
        lambda: nn.Sequential(inner(inputs, middle), inner(middle, outputs)),
        lambda: Net(
            lambda m, x: m.a(x) + m.b(x), a=inner(inputs, outputs), b=inner(inputs, outputs)
        ),
        lambda: Net(
            lambda m, x: m.a(x) * m.b(x).mean((2, 3), keepdim=True).sigmoid(),
            a=inner(inputs, outputs),
            b=inner(inputs, outputs),
        ),
        lambda: Net(
            lambda m, x: m.b(torch.cat([x, m.a(x)], 1)),
            a=inner(inputs, middle),
            b=inner(inputs + middle, outputs),
        ),
        lambda: Net(
            lambda m, x: m.b((halves := m.a(x).chunk(2, 1))[0]) + m.c(halves[1]),
            a=inner(inputs, 16),
            b=inner(8, outputs),
            c=inner(8, outputs),
        ),
        lambda: Net(
            lambda m, x: m.b(m.b(m.a(x))), a=inner(inputs, outputs), b=inner(outputs, outputs)
        ),
    ]
    return rng.choice(branches if depth else leaves)()


@pytest.mark.parametrize("seed", range(90))
def test_shrunk_equals_masked(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    body = block(rng, 8, 16, depth=rng.randint(1, 3))
    model = nn.Sequential(
        conv(3, 8, rng), body, nn.Conv2d(16, 16, 1), nn.Flatten(), nn.Linear(256, 3)
    )
    model, inputs = model.double(), torch.randn(16, 3, 4, 4).double()
    zoo.enliven(model, inputs)
    is_coupled = seed % 3 > 0
    config = [
        {"op_types": ["default", "GRU"], "sparsity": rng.uniform(0.3, 0.6)},
        {"op_names": ["4"], "exclude": True},
    ]
    arguments = {"global_sort": is_coupled and seed % 2 == 0, "round_to": rng.choice([1, 1, 2])}
    dummy_input = inputs[:2] if is_coupled else None
    nc.OneshotPruner(
        model, config, "random_filter", dummy_input=dummy_input, **arguments
    ).compress()

    result = nc.shrink(model, inputs[:2])
    assert " would " not in str(result.report), "a rule was wrong, and the check had to step in"
    assert zoo.parameters(result.model) < zoo.parameters(model)
    with torch.no_grad():
        assert zoo.relative_error(result.model(inputs[2:]), model(inputs[2:])) < 1e-9
    if is_coupled:
        assert_computes_the_same(result.model, model, inputs[2:], 1e-9)
