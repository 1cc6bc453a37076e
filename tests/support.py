"""Small models, data and loops that many tests share."""

import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

ROOT = Path(__file__).parents[1]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
CONVS = {"op_types": ["Conv2d"]}
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp():
    return named(fc1=nn.Linear(8, 16), relu=nn.ReLU(), fc2=nn.Linear(16, 4))


def cnn():
    return named(
        conv1=nn.Conv2d(4, 8, 3, padding=1),
        bn1=nn.BatchNorm2d(8),
        relu1=nn.ReLU(inplace=True),
        conv2=nn.Conv2d(8, 16, 3, padding=1),
        bn2=nn.BatchNorm2d(16),
        relu2=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(16, 4),
    )


def linear(weight, bias=None):
    """A model whose one layer, `fc`, has these values."""
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=bias is not None)
    layer.weight.detach().copy_(weight)
    if bias is not None:
        layer.bias.detach().copy_(torch.as_tensor(bias))
    return named(fc=layer)


def fc(sparsity=None, **keys):
    """A config_list for `linear`."""
    return [{"op_names": ["fc"], **keys} | ({} if sparsity is None else {"sparsity": sparsity})]


def default(sparsity):
    return [{"op_types": ["default"], "sparsity": sparsity}]


def batches(shape=(8,), count=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(6, *shape, generator=generator), torch.randint(4, (6,), generator=generator))
        for _ in range(count)
    ]


def images(count=3, seed=0):
    return batches((4, 5, 5), count, seed)


def cross_entropy(outputs, batch):
    return F.cross_entropy(outputs, batch[1])


def train(model, optimizer, data):
    for inputs, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=1e-3)


def zeros(tensor):
    return int((tensor == 0).sum())


def dead_filters(weight):
    return (weight.flatten(1) == 0).all(1).nonzero().flatten().tolist()


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def traces_of_pruning(model):
    """Every hook and attribute that a pruner might have left on a model."""
    found = []
    for name, module in model.named_modules():
        found += [(name, key) for key, value in vars(module).items() if "hooks" in key and value]
        found += [(name, key) for key in vars(module) if "prun" in key]
    return found + [n for n, p in model.named_parameters() if p._post_accumulate_grad_hooks]  # noqa: SLF001


def environment():
    """For a new process, which must find the package and the tests."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def run_python(*args, cwd=ROOT):
    """Run Python in a new process, and return what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
