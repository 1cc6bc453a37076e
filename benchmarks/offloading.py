"""Time and peak memory of `quantize` at four bits, for random models whose weights are on disk.

python benchmarks/offloading.py [WIDTH:BLOCKS[:CAP] ...]

Each is a Llama in float32, and calibrates on 4 batches of 256 tokens, in a process of its own.
Memory is that whole process's peak, mapped files included. CAP is a limit for it, in gigabytes.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import transformers
from measure import describe_machine, in_new_process, resident, verdict

import nni_compress as nc


def write_model(folder, width, blocks):
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 2048}
    heads = {"num_attention_heads": width // 64, "num_hidden_layers": blocks}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    model.save_pretrained(folder, max_shard_size="100MB")
    return sum(parameter.nbytes for parameter in model.parameters())


def quantize(folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    on_disk = {"device_map": {"": "disk"}, "offload_folder": folder}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **on_disk)
    batches, before = list(torch.randint(2048, (4, 1, 256))), resident("VmRSS")
    start = time.perf_counter()
    nc.quantize(model, batches[0][:, :16], batches, bits=4, folder=Path(folder, "blocks"))
    return time.perf_counter() - start, before, resident("VmHWM")


def main(*jobs):
    print(describe_machine())
    print("| width | blocks | weights | took | for each block | before the call | peak | cap |")
    for job in jobs or ("384:8", "384:64", "1024:40:1.8"):
        width, blocks, *cap = job.split(":")
        with tempfile.TemporaryDirectory() as folder:
            size = in_new_process(write_model, folder, int(width), int(blocks))
            seconds, *memory = in_new_process(quantize, folder)
        cells = [width, blocks, f"{size / 1e9:.2f} GB", f"{seconds:.0f} s"]
        cells += [f"{seconds / int(blocks):.2f} s", *(f"{each / 1e9:.2f} GB" for each in memory)]
        cells += [f"{each} GB: {verdict(memory[1] < float(each) * 1e9)}" for each in cap]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
