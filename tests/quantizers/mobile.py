"""Small networks with the blocks of MobileNets and EfficientNet."""

import torch
from torch import nn

import nni_compress as nc
from tests import zoo

WIDTH, SHAPE = 32, (3, 16, 16)


def convolution(inputs, outputs, kernel=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return layer, nn.BatchNorm2d(outputs)


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = nn.Conv2d(width, 8, 1), nn.ReLU(), nn.Conv2d(8, width, 1), nn.Sigmoid()
        self.weights = nn.Sequential(*layers)

    def forward(self, x):
        return x * self.weights(x.mean((2, 3), keepdim=True))


class Block(nn.Sequential):
    def __init__(self, activation, is_gated):
        wide = 2 * WIDTH
        super().__init__(
            *(*convolution(WIDTH, wide), activation(inplace=True)),
            *(*convolution(wide, wide, 3, wide), activation(inplace=True)),
            *[Gate(wide)] * is_gated,
            *convolution(wide, WIDTH),
        )

    def forward(self, x):
        y = super().forward(x)
        y += x
        return y


def network(activation=nn.ReLU6, is_gated=False):
    """Return a network, and batches to calibrate on."""
    blocks = (Block(activation, is_gated) for _ in range(2))
    head = nn.Conv2d(WIDTH, WIDTH, 1), nn.Flatten(2)
    model = nn.Sequential(*convolution(3, WIDTH, 3), *blocks, *head)
    batches = list(torch.randn(4, 8, *SHAPE))
    zoo.enliven(model, batches[0])
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.weight.data.fill_(1.5)  # so that the activations reach their flat parts
    return model.eval().requires_grad_(False), batches


def on_bytes(patch, runtime, model, batches, **options):
    """Quantise as if all on bytes were cheap, since a network this small gains nothing."""
    own = nc.runtimes.RUNTIMES[runtime]
    steps = {kind: (type(a)(100, 1), type(a)(10)) for kind, (a, _) in own.costs.steps.items()}
    patch.setattr(own, "costs", type(own.costs)(steps, 1, 0, price=10))
    return nc.quantize(model, batches[0][:1], batches, runtime=runtime, **options)
