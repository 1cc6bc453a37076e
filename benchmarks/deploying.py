"""Exported models, run in a process that can't import this package.

python benchmarks/deploying.py DATA_FOLDER [JOB ...]

The jobs `yolo` and `minilm` need ultralytics and sentence-transformers.
"""

import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from stock import without_package
from tasks import TASKS
from torchvision.models import detection

import nni_compress as nc

ROOT = Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shrunk(model, example, sparsity=0.25, **selectors):
    config_list = [(selectors or {"op_types": ["default"]}) | {"sparsity": sparsity}]
    nc.L1FilterPruner(model.eval(), config_list, dummy_input=example).compress()
    return nc.shrink(model, example).model.requires_grad_(False)


def onnx_errors(folder):
    session, errors = onnxruntime.InferenceSession(f"{folder}/model.onnx"), []
    for inputs, outputs in torch.load(f"{folder}/cases.pt"):
        feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
        for actual, expected in zip(session.run(None, feed), outputs, strict=True):
            errors.append(float(np.abs(actual - expected.numpy()).max() / expected.abs().max()))
    return max(errors)


def error_in_onnx(model, example, cases, folder, forward=None):
    """The largest error over some cases, each a list of inputs and a list of torch's outputs."""
    report = nc.export_onnx(model, example, folder / "model.onnx", forward=forward)
    torch.save(cases, folder / "cases.pt")
    return f"{next(iter(report.inputs.values()))}, error {without_package(onnx_errors, folder):.0e}"


def onnx_tokens(folder, script):
    tokens, source = torch.load(f"{folder}/prompt.pt")
    source = {name: value.numpy() for name, value in source.items()}
    generate = runpy.run_path(script)["generate"]
    return generate(f"{folder}/cached.onnx", tokens.numpy(), 20, **source).tolist()


def text_model(model, key, folder, source=lambda batch: {}):
    def inputs(batch, length):
        return source(batch) | {key: torch.randint(1000, 20000, (batch, length))}

    small = shrunk(model, inputs(2, 8), 0.34)
    others = [inputs(*size) for size in [(1, 1), (3, 21), (5, 130)]]
    cases = [(list(x.values()), [small(**x).logits]) for x in others]
    line = error_in_onnx(small, inputs(2, 8), cases, folder, lambda m, x: m(**x).logits)
    if not small.can_generate():
        return line
    nc.export_onnx(small, inputs(2, 8), folder / "cached.onnx", cache=True)
    x = inputs(3, 5)
    torch.save([x[key], {name: x[name] for name in x if name != key}], folder / "prompt.pt")
    for _ in range(20):
        x[key] = torch.cat([x[key], small(**x).logits[:, -1:].argmax(-1)], 1)
    tokens = without_package(onnx_tokens, folder, ROOT / "examples/onnx_generate.py")
    return f"{line}; the same 3 x 20 tokens with the cache: {tokens == x[key].tolist()}"


def bert(data, folder):
    model = transformers.AutoModelForTokenClassification.from_pretrained("dslim/bert-base-NER")
    return text_model(model, "input_ids", folder)


def llama(data, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return text_model(model, "input_ids", folder)


def whisper(data, folder):
    def source(batch):
        return {"input_features": torch.randn(batch, 80, 3000) / 3}

    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return text_model(model, "decoder_input_ids", folder, source)


def scene(height=128, width=128):
    """A noisy image with a red and a green rectangle, and their boxes."""
    image, boxes = torch.rand(3, height, width) / 4, []
    for channel in range(2):
        (x, y), (w, h) = torch.randint(64, (2,)).tolist(), torch.randint(28, 60, (2,)).tolist()
        image[channel, y : y + h, x : x + w] += 0.7
        boxes.append([x, y, x + w, y + h])
    return image, {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor([1, 2])}


def detector(model, folder, steps):
    """Shrink a detector, and train it on rectangles until it has detections to compare."""
    small = shrunk(model, ([scene()[0]],), 0.5).requires_grad_().train()
    for norm in small.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 0.2
    optimizer = torch.optim.Adam(small.parameters(), 2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(small(*map(list, zip(*(scene() for _ in range(4)), strict=True))).values()).backward()
        optimizer.step()
    small.eval().requires_grad_(False)
    images = [scene(*size)[0] for size in [(128, 128), (128, 160), (150, 130)]]
    cases = [([image], list(small([image])[0].values())) for image in images]
    counts = [len(outputs[0]) for _, outputs in cases]
    return f"{error_in_onnx(small, ([scene()[0]],), cases, folder)}, on {counts} detections"


def ssdlite(data, folder):
    options = {"weights_backbone": None, "num_classes": 3, "score_thresh": 0.3}
    return detector(detection.ssdlite320_mobilenet_v3_large(**options), folder, 80)


def faster_rcnn(data, folder):
    options = {"weights_backbone": None, "num_classes": 3, "min_size": 128, "max_size": 192}
    options |= {"box_batch_size_per_image": 32, "rpn_score_thresh": 0.0}
    return detector(detection.fasterrcnn_mobilenet_v3_large_320_fpn(**options), folder, 80)


def yolo(data, folder):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    small = shrunk(DetectionModel("yolov8n.yaml", nc=2, verbose=False), scene()[0][None], 0.5)
    small.requires_grad_().train().args = get_cfg()
    optimizer = torch.optim.Adam(small.parameters(), 2e-3)
    for _ in range(250):
        images, targets = zip(*(scene() for _ in range(4)), strict=True)
        low, high = (torch.cat([each["boxes"] for each in targets]) / 128).chunk(2, 1)
        batch = {"img": torch.stack(images), "bboxes": torch.cat([(low + high) / 2, high - low], 1)}
        batch |= {"cls": torch.arange(8)[:, None] % 2, "batch_idx": torch.arange(8) // 2}
        optimizer.zero_grad()
        small.loss(batch)[0].sum().backward()
        optimizer.step()
    del small.criterion
    small.eval().requires_grad_(False)
    images = [torch.stack([scene(h, w)[0]] * n) for n, h, w in [(1, 128, 128), (3, 128, 192)]]
    cases = [([x], [small(x)[0]]) for x in images]
    counts = [int((y[0][0, 4:] > 0.25).sum()) for _, y in cases]
    line = error_in_onnx(small, images[0], cases, folder, lambda model, x: model(x)[0])
    return f"{line}, on {counts} boxes over the threshold"


def stock_score(folder, kind, name, data, benchmarks):
    task = runpy.run_path(f"{benchmarks}/tasks.py")["TASKS"][name](Path(data), False)
    return task.score(getattr(transformers, kind).from_pretrained(folder))


def pretrained(name):
    def job(data, folder):
        task = TASKS[name](data, False)
        *fitted, last = task.calibration
        result = nc.auto_compress(
            task.model, task.dummy_input, fitted, params=0.85, uniform=True, validation=[last]
        )
        padding = nc.export_pretrained(result.model, folder).padding
        kind = type(task.model).__name__
        stock = without_package(stock_score, folder, kind, name, data, ROOT / "benchmarks")
        ours = task.score(result.model)
        return f"{ours:.2f}, stock {stock:.2f}, padding {padding}; {result.report.fidelity}"

    return job


def stock_cosine(folder, name, texts):
    from sentence_transformers import SentenceTransformer

    small, dense = (SentenceTransformer(each).encode(texts) for each in (folder, name))
    return float((small * dense).sum(1).mean())


def minilm(data, folder):
    from sentence_transformers import SentenceTransformer

    def read(file):
        lines = (data / "sst2" / file).read_text(encoding="utf-8").splitlines()[1:]
        return [text for line in lines if len((text := line.split("\t")[0]).split()) > 10][:384]

    def batches(texts):
        return [dict(model.preprocess(texts[i : i + 32])) for i in range(0, len(texts), 32)]

    model = SentenceTransformer(name := "sentence-transformers/all-MiniLM-L6-v2")
    fitted, held_out = batches(read("train.tsv")), batches(read("dev.tsv"))
    result = nc.auto_compress(
        model, (fitted[0],), fitted, params=0.85, uniform=True, validation=held_out
    )
    nc.export_pretrained(result.model, folder, dummy_input=(fitted[0],))
    stock = without_package(stock_cosine, folder, name, read("dev.tsv"))
    return f"cosine {result.report.fidelity.value:.4f}, stock {stock:.4f}"


JOBS = {job.__name__: job for job in (bert, llama, whisper, ssdlite, faster_rcnn, yolo, minilm)}
JOBS |= {name: pretrained(name) for name in ("distilbert", "smollm2", "vit")}

if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    for name in sys.argv[2:] or JOBS:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {JOBS[name](Path(sys.argv[1]), Path(folder))} |", flush=True)
