"""The constants in `runtimes/costs.py`: each operation's time in float and on bytes.

python benchmarks/operation_costs.py [onnxruntime | executorch]

Each operation stands between depthwise convolutions, whose own time is subtracted. Times are for
one element of its output, in units of a pointwise float convolution's multiply-add.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from measure import describe_machine, interleaved
from peers_int8 import InExecuTorch, InOnnx
from torch import nn

import nni_compress as nc
from nni_compress.runtimes import RUNTIMES
from nni_compress.runtimes.costs import Cost, Costs

WIDTH, SIZE, REPEATS = 96, 28, 4


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def convolution(kernel, groups=1):
    return nn.Conv2d(WIDTH, WIDTH, kernel, padding=kernel // 2, groups=groups)


OPERATIONS = {
    "nothing": nn.Identity,
    "convolution of 96 multiply-adds": partial(convolution, 1),
    "convolution of 864": partial(convolution, 3),
    "depthwise of 9": partial(convolution, 3, WIDTH),
    "depthwise of 25": partial(convolution, 5, WIDTH),
    "add": partial(Calling, lambda x: x + x),
    "mul": partial(Calling, lambda x: x * x),
    "hardswish": nn.Hardswish,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "abs, with a conversion on each side": partial(Calling, lambda x: x.abs()),
}


def main(runtime):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(describe_machine())
    is_onnx, x = runtime == "onnxruntime", torch.rand(1, WIDTH, SIZE, SIZE)
    free = dict.fromkeys(RUNTIMES[runtime].costs.steps, (Cost(1e6), Cost(0)))
    RUNTIMES[runtime].costs = Costs(free, 0, 0, 1e-3)  # so that all that can be is on bytes
    export = partial(nc.export_onnx, dynamic_axes=None) if is_onnx else nc.export_executorch
    calls = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, make in OPERATIONS.items():
            steps = [each for _ in range(REPEATS) for each in (make(), convolution(3, WIDTH))]
            dense = nn.Sequential(convolution(1), *steps, convolution(1)).eval()
            options = {"runtime": runtime, "algorithm": "nearest", "activations": "static"}
            for model in dense, nc.quantize(dense, x, [x], **options).model:
                export(model, x, file := Path(folder, str(len(calls))))
                run = (InOnnx if is_onnx else InExecuTorch)(file)
                calls[name, model is dense] = partial(run, x)
        times = interleaved(calls, 100, 3)
    own = {key: (each - times["nothing", key[1]]) for key, each in times.items()}
    unit = own["convolution of 96 multiply-adds", True] / WIDTH
    print(f"one multiply-add: {1e9 * unit / REPEATS / x.numel():.4f} ns")
    for name in list(OPERATIONS)[1:]:
        print(f"| {name} | {own[name, True] / unit:.0f} | {own[name, False] / unit:.0f} |")


if __name__ == "__main__":
    main(sys.argv[1])
