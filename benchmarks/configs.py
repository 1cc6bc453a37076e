"""Run the shipped configs, and score each saved model again in a new process.

python benchmarks/configs.py DATA_FOLDER OUT_FOLDER [NAME ...]

DATA_FOLDER takes the place of `data/` in the configs. Finished runs in OUT_FOLDER are kept.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from measure import verdict

from nni_compress.experiment.reading import yaml_file

CONFIGS = Path(__file__).parents[1] / "configs"


def run(file, out, *overrides):
    command = [sys.executable, "-m", "nni_compress", "run", file, *overrides, "--out", out]
    subprocess.run([*command, "--resume"], check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / "result.json").read_text())


def main(data, out, *names):
    print("| config | dense | compressed | MACs | non-zeros | latency | took | reloaded |")
    for config in [CONFIGS / f"{name}.yaml" for name in names] or sorted(CONFIGS.glob("*.yaml")):
        moved = [
            f"data.{key}={Path(data, value.removeprefix('../data/')).resolve()}"
            for key, value in yaml_file.read(config)["data"].items()
            if str(value).startswith("../data/")
        ]
        folder, start = Path(out, config.stem), time.perf_counter()
        result = run(config, folder, *moved)
        took, (dense, small) = time.perf_counter() - start, (result["dense"], result["compressed"])
        file = folder / ("best.yaml" if "search" in result else "experiment.yaml")
        reloading = "model.checkpoint=model.safetensors", "model.offload=null", "stages=[]"
        again = run(file, folder / "reloaded", *reloading)
        shares = [f"{small[key] / dense[key]:.2f}" for key in ("macs", "nonzeros", "latency_ms")]
        cells = [config.stem, f"{dense['metric']:.4g}", f"{small['metric']:.4g}", *shares]
        is_same = again["compressed"]["metric"] == small["metric"]
        print(f"| {' | '.join(cells)} | {took:.0f} s | {verdict(is_same)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
