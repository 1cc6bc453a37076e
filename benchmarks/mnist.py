"""Test error of the two MNIST configs over three seeds, at several degrees of pruning.

python benchmarks/mnist.py DATA_FOLDER lenet300 1 12 40

A factor of 1 is the dense network under the same recipe. `--tune` holds out a sixth of the
training set and reports the error on that alone, for choosing settings.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import torch

from nni_compress.experiment.commands import load_experiment, run_experiment

CONFIGS = Path(__file__).parents[1] / "configs"
SHIPPED_FACTOR = 12


def run_quietly(config, overrides):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        return run_experiment(load_experiment(config, overrides), Path(out))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that has mnist/")
    parser.add_argument("model", choices=["lenet300", "lenet5"])
    parser.add_argument("factors", type=float, nargs="+", help="how many times fewer weights")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value")
    args = parser.parse_args()
    torch.set_num_threads(1)

    for factor in args.factors:
        overrides = [f"data.root={args.data.resolve() / 'mnist'}", *args.set]
        if factor != SHIPPED_FACTOR:
            overrides.append(f"stages.1.prune.config_list.0.final_sparsity={1 - 1 / factor}")
        if args.tune:
            overrides.append(f"data.validation={1 / 6}")
        config = CONFIGS / f"agp_{args.model}_mnist.yaml"
        results = [run_quietly(config, [*overrides, f"seed={seed}"]) for seed in range(args.seeds)]
        scored = [r["stages"][-1] if args.tune else r["compressed"] for r in results]
        errors = [100 * (1 - figures["metric"]) for figures in scored]
        size = results[0]["compressed"]
        print(
            f"{args.model} at {factor:g}x ({size['params'] / size['nonzeros']:.1f}x with biases): "
            f"{'validation' if args.tune else 'test'} error "
            f"{', '.join(f'{error:.2f}' for error in errors)}; mean {statistics.mean(errors):.2f}%",
            flush=True,
        )


if __name__ == "__main__":
    main()
