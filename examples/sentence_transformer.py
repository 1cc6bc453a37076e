"""Compress a SentenceTransformer, and load the result with `SentenceTransformer(folder)`.

python examples/sentence_transformer.py MODEL SENTENCES.txt FOLDER
"""

import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

import nni_compress as nc

name, file, folder = sys.argv[1:]
model = SentenceTransformer(name, device="cpu")
texts = Path(file).read_text(encoding="utf-8").splitlines()[:512]
batches = [dict(model.preprocess(texts[i : i + 32])) for i in range(0, len(texts), 32)]

# Its forward takes one dict, so the example is a tuple that holds one.
result = nc.auto_compress(model, (batches[0],), batches, macs=0.7, uniform=True)
print(result.report)
print(nc.export_pretrained(result.model, folder, dummy_input=(batches[0],)))

small = SentenceTransformer(folder, device="cpu")
print(small.similarity(small.encode(texts[:2]), model.encode(texts[:2])))
