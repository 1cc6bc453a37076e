"""Prune a whole pretrained BERT to 2:4. Takes the model's hub name or folder, and an output."""

import sys

from transformers import AutoModel

from nni_compress import LevelPruner

source, target = sys.argv[1:] or ["google-bert/bert-base-uncased", "runs/bert-2of4"]

model = AutoModel.from_pretrained(source)
pruner = LevelPruner(model, [{"op_types": ["Linear"], "pattern": "2:4"}])
pruner.compress()
pruner.finalize().save_pretrained(target)
print(pruner.report())
