"""An embedder and a reranker, each loaded from its ONNX folder by sentence-transformers.

python benchmarks/onnx_folders.py DATA_FOLDER PYTHON

PYTHON is the interpreter of another environment, which has sentence-transformers and optimum-onnx.
The latter needs an older transformers than we do. This one needs the same sentence-transformers.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import zoo
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

import nni_compress as nc

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
STOCK = """
import json, sys
sys.modules["nni_compress"] = None
import sentence_transformers as st, torch
folder, samples = json.load(sys.stdin)
if isinstance(samples[0], str):
    outputs = st.SentenceTransformer(folder, backend="onnx").encode(samples)
else:
    reranker = st.CrossEncoder(folder, backend="onnx", activation_fn=torch.nn.Identity())
    outputs = reranker.predict(samples)
print(json.dumps(outputs.tolist()))
"""


def compare(python, dense, samples, encode, run, tokenizer=None):
    fit, scored = (list(map(encode, zoo.in_batches(each, 32))) for each in samples)
    example = fit[0] if tokenizer else (fit[0],)
    options = {"forward": run, "validation": scored, "runtime": "onnxruntime"}
    result = nc.quantize(dense, example, fit, **options)
    with tempfile.TemporaryDirectory() as folder:
        nc.export_pretrained(
            result.model, folder, tokenizer=tokenizer, dummy_input=example, onnx=True
        )
        job = json.dumps([folder, samples[1]])
        printed = subprocess.check_output([python, "-c", STOCK], input=job, text=True)
    with torch.no_grad():
        expected = torch.cat([run(dense, dict(batch)) for batch in scored])
    actual = torch.tensor(json.loads(printed.splitlines()[-1])).view_as(expected)
    error = float((actual - expected).norm() / (expected - expected.mean(0)).norm())
    print(
        f"{type(dense).__name__}: reported {result.report.fidelity.error:.4f}, loaded {error:.4f}"
    )


def main(data, python):
    texts = [zoo.sentences(Path(data), side, 256) for side in ("fit", "score")]
    embedder = SentenceTransformer(EMBEDDER, device="cpu")

    def embed(model, batch):
        return model(batch)["sentence_embedding"]

    compare(python, embedder, texts, lambda some: dict(embedder.preprocess(some)), embed)

    def score(model, batch):
        return model(**batch).logits

    encode = zoo.tokenized(RERANKER)
    pairs = [
        [(" ".join(own[i - i % 2].split()[2:6]), each) for i, each in enumerate(own)]
        for own in texts
    ]
    reranker = zoo.pretrained("AutoModelForSequenceClassification", RERANKER)
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    compare(
        python,
        reranker,
        pairs,
        lambda some: encode(*map(list, zip(*some, strict=True))),
        score,
        tokenizer,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
