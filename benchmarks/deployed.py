"""Our int8 files beside each runtime's own int8 and its float, on one thread.

python benchmarks/deployed.py DATA_FOLDER WORK_FOLDER [MODEL:RUNTIME ...] [--tune]

Files that are in WORK_FOLDER already are used again. They are scored and timed in a process that
can't import this package. The runtime `torch` times the default model in eager torch. `openvino`
runs onnxruntime's files, if that package is installed.
"""

import argparse
import json
import logging
import warnings
from functools import partial
from pathlib import Path

import peers_int8
import tasks
import torch
from measure import describe_machine, interleaved, time_and_memory
from stock import without_package

import nni_compress as nc

MOBILE = {
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
}
IMAGES = MOBILE | {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
ROWS = [f"{model}:{runtime}" for model in MOBILE for runtime in ("onnxruntime", "executorch")]
ROWS += [f"{model}:onnxruntime" for model in ("resnet18", "resnet50", "distilbert")]
ROWS += ["mobilenetv2:torch"]


def judge(benchmarks, runtime, files, samples):
    """Return each file's accuracy, and its milliseconds on each of the inputs to time."""
    import sys
    from functools import partial

    sys.path.insert(0, benchmarks)
    import peers_int8
    from measure import interleaved

    def call(model, batch):
        return model(**batch) if isinstance(batch, dict) else model(batch)

    torch.set_num_threads(1)
    batches, labels, timed = torch.load(samples)
    models = {name: peers_int8.RUNNERS[runtime](file) for name, file in files.items()}
    times = [interleaved({k: partial(call, m, x) for k, m in models.items()}, n) for x, n in timed]
    results = {}
    for name, model in models.items():
        classes = torch.cat([call(model, batch).argmax(1) for batch in batches])
        score = 100 * float((classes == labels).float().mean())
        results[name] = score, [1e3 * each[name] for each in times]
    return results


def write_files(task, runtime, folder):
    """Return what our call and our export took, and what the export said."""
    is_text, x = isinstance(task.dummy_input, dict), task.dummy_input
    x = x if is_text else x[:1].clone()
    call = partial(nc.quantize, task.model, x, task.calibration, runtime=runtime)
    result, seconds, memory = time_and_memory(call)
    if runtime == "executorch":
        note = f"XNNPACK has {nc.export_executorch(result.model, x, folder / 'ours').delegated:.0%}"
        peers_int8.executorch_file(task.model, x, folder / "float")
        peers_int8.executorch_file(task.model, x, folder / "own", task.calibration)
    else:
        axes, note = "auto" if is_text else {"input": [0]}, ""
        for name, model in {"ours": result.model, "float": task.model}.items():
            nc.export_onnx(model, x, folder / name, dynamic_axes=axes)
        images = None if is_text else task.calibration
        peers_int8.onnxruntime_int8(folder / "float", folder / "own", images)
    return f"{seconds:.0f} s, {memory / 1e9:.1f} GB; {note}".strip("; ")


def compare(task, runtime, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (note := folder / "note.json").exists():
        note.write_text(
            json.dumps(write_files(task, runtime.replace("openvino", "onnxruntime"), folder))
        )
    batches, middle = task.score.batches, task.calibration[len(task.calibration) // 2]
    if isinstance(middle, dict):
        timed = [({name: each[:1] for name, each in middle.items()}, 100), (middle, 10)]
    else:
        batches, timed = list(torch.cat(batches).split(1)), [(middle[:1].clone(), 200)]
    torch.save((batches, task.score.labels, timed), samples := folder / "samples.pt")
    files = {name: folder / name for name in ("float", "own", "ours")}
    results = without_package(judge, Path(__file__).parent, runtime, files, samples)
    samples.unlink()
    cells = [
        f"{score:.1f}, {' and '.join(f'{t:.2f}' for t in times)} ms, "
        f"{files[name].stat().st_size / 1e6:.1f} MB"
        for name, (score, times) in results.items()
    ]
    return [*cells, json.loads(note.read_text())]


@torch.no_grad()
def in_torch(task):
    x = task.dummy_input[:1].clone()
    models = {"float": task.model, "ours": nc.quantize(task.model, x, task.calibration).model}
    times = interleaved({name: partial(model, x) for name, model in models.items()}, 100, 2)
    cells = [
        f"{task.score(model):.1f}, {1e3 * times[name]:.2f} ms" for name, model in models.items()
    ]
    return cells[0], "", cells[1], ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print(describe_machine())
    print("| model | runtime | float | its own int8 | ours | quantize took |", flush=True)
    for name, runtime in (row.split(":") for row in args.rows):
        make = partial(tasks.from_timm, IMAGES[name]) if name in IMAGES else tasks.TASKS[name]
        task = make(args.data, args.tune)
        folder = args.work / f"{name}-{runtime.replace('openvino', 'onnxruntime')}"
        cells = in_torch(task) if runtime == "torch" else compare(task, runtime, folder)
        print(f"| {' | '.join([name, runtime, *cells])} |", flush=True)
