"""Write the frozen files of a release: `python -m tests.released.freeze FOLDER`.

Run it once, with that release installed and its clone as the working directory. The files stand
for what users have stored, so those of an earlier release are never written again.
"""

import gzip
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import nni_compress as nc
from nni_compress.cli import main as command_line
from nni_compress.experiment.checkpoint import Checkpoints
from tests.integrations import trainers
from tests.released import subjects
from tests.released.subjects import BATCHES, MODELS, PRUNERS, Training

EXPERIMENT = """
model: {name: convnet, args: {width: 4}}
data: {name: digits, limit: {train: 64, validation: 32, test: 32}}
device: cpu
stages:
  - train: {epochs: 1}
  - prune: {pruner: l1, config_list: [{op_types: [default], sparsity: 0.5}]}
  - shrink
  - train: {epochs: 2, distill: true}
"""


def write_pickle(value, path):
    with gzip.GzipFile(path, "wb", mtime=0) as file:
        torch.save(value, file)


def compressed(name):
    build, inputs = MODELS[name]
    model, half = build().eval(), {"op_types": ["default", "LSTM"], "sparsity": 0.5}
    if name == "sparse":
        nc.LevelPruner(model, [{"op_names": ["0", "2"], "sparsity": 0.99}]).compress()
        result = nc.compile_sparse(model, inputs)
        assert [row.is_sparse for row in result.report] == [True, True, False], result.report
        return result.model
    if name == "masked":  # its pruner is still attached
        return nc.LevelPruner(model, [half]).compress()
    if name == "own_sizes":  # cut filters still emit a constant, so the last layer gains a bias
        nc.L1FilterPruner(model, [{"op_names": ["first"], "sparsity": 0.5}]).compress()
    else:
        model = model.bfloat16() if name == "bfloat16" else model
        nc.L1FilterPruner(model, [half], dummy_input=inputs).compress()
    return nc.shrink(model, inputs).model


def write_model(name, model, folder):
    nc.save(model, folder / f"{name}.safetensors")
    if name != "llama":  # whether its pickle loads is up to transformers
        write_pickle(model, folder / f"{name}.pickle.gz")
    expected = {"outputs": subjects.run(name, model), "printed": str(model)}
    torch.save(expected, folder / f"{name}.expected.pt")


def write_pruner(name, folder):
    training = Training(name)
    training.pruner.compress()
    training.advance(range(Training.STOP))
    torch.save({k: part.state_dict() for k, part in training.parts.items()}, folder / f"{name}.pt")
    training.advance(range(Training.STOP, Training.END))
    if name == "l1":
        training.pruner.export_model(folder / "exported.pt", folder / "exported_masks.pt")
    return training.model.state_dict(), training.pruner.masks


def write_results(path):
    model, (inputs, _) = subjects.mlp().eval(), BATCHES[0]
    results = {
        "auto_compress": nc.auto_compress(model, inputs, BATCHES, macs=0.5),
        "sensitivity": nc.sensitivity(model, inputs, BATCHES),
        "profile": nc.profile(model, inputs),
        "compile_sparse": nc.compile_sparse(compressed("sparse"), MODELS["sparse"][1]),
    }
    pruner = nc.L1FilterPruner(model, [subjects.FIRST | {"sparsity": 0.5}], dummy_input=inputs)
    results |= {"shrink": nc.shrink(pruner.compress(), inputs), "report": pruner.report()}
    write_pickle({name: (result, repr(result)) for name, result in results.items()}, path)


def write_run(folder):
    """Keep a run's folder as it is between the two epochs of its last stage, and its result."""
    scratch, save = folder.with_name("scratch"), Checkpoints.save

    def save_and_copy(self, job, history, stage):
        save(self, job, history, stage)
        if len(history.stages) == 3 and stage and stage.get("training", stage)["done"] == 1:
            shutil.copytree(
                scratch / "out", folder, ignore=shutil.ignore_patterns(".*", "tensorb*")
            )

    scratch.mkdir()
    (scratch / "experiment.yaml").write_text(EXPERIMENT)
    Checkpoints.save = save_and_copy
    assert (
        command_line(["run", str(scratch / "experiment.yaml"), "--out", str(scratch / "out")]) == 0
    )
    result = json.loads((scratch / "out/result.json").read_text())
    result.pop("load", None)  # it has full paths
    folder.with_name("run_result.json").write_text(json.dumps(result, indent=2) + "\n")
    shutil.rmtree(scratch)


def write_trainer_checkpoints(folder):
    scratch = folder / "scratch"
    ends = {name: run("statistics", scratch) for name, run in trainers.RUNS.items()}
    stored = torch.load(scratch / "step=6.ckpt")
    # The state of Lightning's own callbacks holds this machine's paths.
    stored["callbacks"] = {k: v for k, v in stored["callbacks"].items() if "Pruning" in k}
    torch.save(stored, folder / "lightning.ckpt")
    shutil.copytree(scratch / "checkpoint-6", folder / "checkpoint-6")
    for unneeded in ("training_args.bin", "rng_state.pth"):
        (folder / "checkpoint-6" / unneeded).unlink()
    torch.save({name: trainers.outcome(*end) for name, end in ends.items()}, folder / "expected.pt")
    shutil.rmtree(scratch)


def write_manual(folder):
    for page in [Path("README.md"), *Path("docs").glob("*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
            (folder / f"{page.stem}.txt").write_text("\n".join(blocks))
        blocks = re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.M | re.S)
        for index, block in enumerate(blocks):
            (folder / f"{page.stem}_{index}.yaml").write_text(block)
    for config in Path("configs").glob("*.yaml"):
        shutil.copy(config, folder)


def main(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in ("models", "pruners", "trainers", "manual"):
        (folder / name).mkdir(parents=True)
    for name in sorted(MODELS.keys() - {"sparse_without_kernel"}):
        write_model(name, compressed(name), folder / "models")
    # Without the C kernel a sparse layer stores other buffers.
    kernel = next(name for name in sys.modules if name.endswith("._kernel"))
    script = f"""
import sys, pathlib
sys.modules["{kernel}"] = None
from tests.released import freeze
folder = pathlib.Path({str(folder / "models")!r})
model = freeze.nc.load(freeze.subjects.wide(), folder / "sparse.safetensors")
freeze.write_model("sparse_without_kernel", model, folder)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    ends = {name: write_pruner(name, folder / "pruners") for name in PRUNERS}
    torch.save(ends, folder / "pruners/expected.pt")
    write_results(folder / "results.pickle.gz")
    write_run(folder / "run")
    write_trainer_checkpoints(folder / "trainers")
    write_manual(folder / "manual")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
