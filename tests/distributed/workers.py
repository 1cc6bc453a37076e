"""What the two worker processes run, and the model and data that they share with the tests."""

import gc
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from tests.support import batches, named

HIDDEN = {"op_names": ["fc1", "fc2"]}


def join_group(rank, store):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", store.as_uri(), timeout, world_size=2, rank=rank)


def call(function, *args):
    gc.collect()
    return function(*args)


def network(seed=0):
    """The hidden layers' rows don't divide evenly between two ranks."""
    torch.manual_seed(seed)
    layers = {"fc1": nn.Linear(8, 15), "relu1": nn.ReLU(), "fc2": nn.Linear(15, 9)}
    return named(**layers, relu2=nn.ReLU(), fc3=nn.Linear(9, 4)).double()


def data(rank=None, count=4):
    """Whole batches, or one rank's half of each."""
    half = slice(None) if rank is None else slice(rank, None, 2)
    return [(x[half].double(), y[half]) for x, y in batches(count=count)]
