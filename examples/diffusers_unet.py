"""Compress the U-Net of a diffusion model, sample with it, and export it to ONNX.

python examples/diffusers_unet.py PIPELINE FOLDER
"""

import sys
from pathlib import Path

import torch
from diffusers import DDIMPipeline, UNet2DModel

import nni_compress as nc

pipeline, folder = DDIMPipeline.from_pretrained(sys.argv[1]), Path(sys.argv[2])
dense, batches = pipeline.unet, []


def record(_, args):
    batches.append({"sample": args[0], "timestep": args[1].expand(len(args[0]))})


# The calibration data is what the U-Net sees while it samples, at every level of noise.
with dense.register_forward_pre_hook(record):
    pipeline(batch_size=8, num_inference_steps=16)

result = nc.auto_compress(dense, batches[0], batches, macs=0.8)
print(result.report)
print(nc.export_onnx(result.model, batches[0], folder / "unet.onnx"))

# The config of diffusers can't express the new widths, so we use our own file.
nc.save(result.model, folder / "unet.safetensors")
with torch.device("meta"):
    fresh = UNet2DModel.from_config(dense.config)
pipeline.unet = nc.load(fresh, folder / "unet.safetensors").eval()
pipeline(num_inference_steps=16).images[0].save(folder / "sample.png")
