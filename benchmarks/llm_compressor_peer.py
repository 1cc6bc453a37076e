"""llm-compressor's folder of a model, for `vllm_folders.py`. It needs `pip install llmcompressor`.

python benchmarks/llm_compressor_peer.py MODEL SCHEME WINDOWS OUT

The recipes are those that its examples give for each scheme. At four bits its groups have 64
weights, as ours do. WINDOWS is a file of token ids.
"""

import sys

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier
from transformers import AutoModelForCausalLM

name, scheme, windows, out = sys.argv[1:]
layers = {"targets": "Linear", "ignore": ["lm_head"]}
if scheme == "int4":
    group = preset_name_to_scheme("W4A16", ["Linear"])
    group.weights.group_size = 64
    recipe = [GPTQModifier(config_groups={"group": group}, ignore=["lm_head"])]
elif scheme == "int8":
    recipe = [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(scheme="W8A8", **layers)]
else:
    recipe = [QuantizationModifier(scheme="FP8_DYNAMIC", **layers)]

model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), torch.load(windows)
data = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
options = {"num_calibration_samples": len(ids), "max_seq_length": ids.shape[1]}
oneshot(model=model, dataset=data, recipe=recipe, **options)
model.save_pretrained(out)
