"""The filter criteria on one Fashion-MNIST network, before and after fine-tuning.

python benchmarks/filter_criteria.py FASHION_MNIST_FOLDER
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import torch

from nni_compress.experiment.commands import load_experiment, run_experiment

CONFIG = Path(__file__).parents[1] / "configs/filter_criteria_fashion.yaml"
CRITERIA = ["l1", "l2", "fpgm", "slim", "taylorfo", "apoz", "mean_activation", "random_filter"]


def run(out, overrides, stages):
    spec = load_experiment(CONFIG, [f"data.root={Path(sys.argv[1]).resolve()}", *overrides])
    with contextlib.redirect_stdout(io.StringIO()):
        return run_experiment(spec | {"stages": spec["stages"][stages]}, out)


torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    dense = run(Path(folder, "dense"), [], slice(1))
    print(f"dense: {dense['dense']['metric']:.1%}")
    print("| criterion | after the cut | after fine-tuning |")
    for name in CRITERIA:
        overrides = [
            f"model.checkpoint={Path(folder, 'dense/model.safetensors')}",
            f"stages.1.prune.pruning_algorithm={name}",
        ]
        (stage,) = run(Path(folder, name), overrides, slice(1, None))["stages"]
        before, after = stage["metric_before_training"], stage["metric"]
        print(f"| `{name}` | {before:.1%} | {after:.1%} |", flush=True)
