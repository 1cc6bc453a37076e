"""Write the frozen files of the second release, as `freeze.py` wrote those of the first."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import nni_compress as nc
from nni_compress.blockwise.folder import BlockFolder
from nni_compress.surgery.depth import drop_edits, find_parts
from nni_compress.surgery.edits import Surgery
from tests.released import freeze, subjects_2
from tests.released.subjects_2 import BY_BLOCK, MODELS, ROWS, Training, filled

EXPERIMENT = """
model: {name: convnet, args: {width: 4}}
data: {name: digits, limit: {train: 64, validation: 32, test: 32}}
device: cpu
stages:
  - train: {epochs: 1}
  - prune: {pruner: l1, config_list: [{op_types: [default], sparsity: 0.5}]}
  - shrink
  - qat: {train: {epochs: 2}}
"""
OUTPUTS = [{"op_types": ["Linear"], "quant_types": ["weight", "input", "output"]}]
OPTIONS = {
    "static": {"activations": "static"},
    "four_bits": {"bits": 4, "activations": None},
    "rounded_outputs": {"activations": "static", "config_list": OUTPUTS},
    "slower": {"activations": "auto"},
    "tied": {"bits": 4, "group_size": 16, "activations": None},
    "experts": {"activations": None},
}


def tokenizer():
    words = Tokenizer(models.WordPiece({f"w{i}": i for i in range(20)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w19", unk_token="w0")


def compressed(name):
    build, x = MODELS[name]
    model = filled(build())
    if name == "trimmed":
        return nc.trim_vocabulary(model, tokenizer(), ["w3 w7 w11"]).model
    if name in ("dropped", "shallow"):
        parts = [
            p for p in find_parts(model, x) if p.name.endswith(("1", "2.self_attn", "2.inner"))
        ]
        return Surgery(drop_edits(model, parts)).on_copy(model)
    if name == "smoothed":
        model[0].weight.data[:, :2] /= 50
    if name == "sparse_int8":
        nc.LevelPruner(
            model, [{"op_names": ["0"], "sparsity": 0.9, "block_shape": [1, 4]}]
        ).compress()
    with patch("nni_compress.quantizers.choice.median_seconds", lambda *_: [2, 1]):
        options = {"activations": "dynamic", "algorithm": "nearest"} | OPTIONS.get(name, {})
        small = nc.quantize(model, x, [x], **options).model
    if name != "sparse_int8":
        return small
    timings = dict.fromkeys(["median_seconds", "latencies_ms"], lambda *_: [2, 1])
    with patch.multiple(sys.modules["nni_compress.pruners.compile_sparse"], **timings):
        return nc.compile_sparse(small, x).model


def write_model(name, folder):
    nc.save(model := compressed(name), folder / f"{name}.safetensors")
    if name not in subjects_2.IN_TRANSFORMERS:  # whether their pickles load is up to transformers
        freeze.write_pickle(model, folder / f"{name}.pickle.gz")
    return subjects_2.run(name, model)


def write_blocks(name, folder):
    """Keep a folder as it is after two of its three blocks, and the outputs at the end."""
    write = BlockFolder.write_block

    def stop_at_the_last(self, index, block):
        if index == 2:
            raise KeyboardInterrupt
        write(self, index, block)

    with patch.object(BlockFolder, "write_block", stop_at_the_last), suppress(KeyboardInterrupt):
        BY_BLOCK[name](folder / name)
    outputs = BY_BLOCK[name](shutil.copytree(folder / name, folder / "scratch")).model(ROWS[0])
    shutil.rmtree(folder / "scratch")
    return outputs.detach()


def write_quantizer(path):
    training = Training()
    training.quantizer.compress()
    training.advance(range(Training.STOP))
    torch.save({key: part.state_dict() for key, part in training.parts.items()}, path)
    training.advance(range(Training.STOP, Training.END))
    return training.model.state_dict()


def write_results(path):
    model, x = filled(subjects_2.two_layers()), MODELS["four_bits"][1]
    results = {
        "quantize": nc.quantize(model, x, [x]),
        "auto_compress": nc.auto_compress(model, x, [x], bytes=0.3, methods="all"),
        "prune_by_block": BY_BLOCK["pruned"](None),
    }
    freeze.write_pickle({name: (result, repr(result)) for name, result in results.items()}, path)


def main(folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in ("models", "blocks", "manual"):
        (folder / name).mkdir(parents=True)
    expected = {name: write_model(name, folder / "models") for name in MODELS}
    expected |= {name: write_blocks(name, folder / "blocks") for name in BY_BLOCK}
    expected["quantizer"] = write_quantizer(folder / "quantizer.pt")
    torch.save(expected, folder / "expected.pt")
    write_results(folder / "results.pickle.gz")
    with patch.object(freeze, "EXPERIMENT", EXPERIMENT):
        freeze.write_run(folder / "run")
    freeze.write_manual(folder / "manual")
    for file in (folder / "manual").iterdir():  # an unchanged file is kept once
        earlier = Path(__file__).with_name("v1") / "manual" / file.name
        if earlier.exists() and earlier.read_bytes() == file.read_bytes():
            file.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
