"""The arguments of the `nni-compress` command.

This module is outside the package, since importing that imports torch. So `--help` and mistakes in
the arguments are answered at once.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

TEMPLATES = ("demo", "images", "text", "language-model")
_EXAMPLES = """examples:
  # A language model for llama.cpp, in 90 MB. It writes its own calibration text.
  nni-compress compress HuggingFaceTB/SmolLM2-135M-Instruct -o small.gguf --size 90MB

  # The same at four bits, calibrated on your chats too.
  nni-compress compress ./my-model -o small.gguf --bits 4 --data chats.jsonl

  # A folder for vLLM, with weights and activations in eight-bit floats.
  nni-compress compress ./my-model -o served --for vllm --format fp8

  # A classifier for onnxruntime, in a third of the time.
  nni-compress compress timm/resnet18.a1_in1k -o fast.onnx --latency 0.33 --data photos/

  # A MobileNet for a phone. The photos need no labels.
  nni-compress compress timm/mobilenetv3_small_100.lamb_in1k -o small.pte --data photos/
"""


def _parser() -> argparse.ArgumentParser:
    pages = {"epilog": _EXAMPLES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        prog="nni-compress",
        description="Compress PyTorch models.",
        **pages,  # type: ignore[arg-type]
    )
    parser.add_argument("--version", action="version", version=version("nni_compress"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")

    compress = commands.add_parser("compress", help="compress one model into one file", **pages)  # type: ignore[arg-type]
    run = commands.add_parser("run", help="run an experiment")
    check = commands.add_parser("check", help="check an experiment, without training")
    init = commands.add_parser("init", help="write an experiment to start from")
    demo = commands.add_parser("demo", help="prune and quantise a small network on the 8x8 digits")
    inspect = commands.add_parser("inspect", help="list a model's layers and groups, or tensors")

    _add_compress_arguments(compress)
    inspect.add_argument("file", type=Path, help="an experiment (.yaml), or a saved model")
    init.add_argument("file", type=Path, nargs="?", default=Path("experiment.yaml"))
    init.add_argument(
        "--template", choices=TEMPLATES, default="demo", help="the kind of model (default: demo)"
    )
    for command in (run, check):
        command.add_argument("file", type=Path, help="the experiment, in YAML")
    for command in (run, check, demo):
        command.add_argument(
            "overrides", nargs="*", metavar="key=value", help="as in stages.0.train.epochs=3"
        )
    for command in (run, demo):
        command.add_argument("--out", type=Path, help="folder for the results (default: in runs/)")
    for command in (compress, run, demo):
        command.add_argument("--resume", action="store_true", help="go on with a run that stopped")
    return parser


def _add_compress_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        required=True,
        help="a .gguf, .onnx, .pte or .safetensors file, or a folder for from_pretrained",
    )
    parser.add_argument(
        "--for",
        dest="runtime",
        metavar="RUNTIME",
        help="llama.cpp, vllm, onnxruntime, executorch or torch (default: what runs OUT)",
    )
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--bits",
        type=int,
        metavar="N",
        help="of the weights (default: 4 for llama.cpp and vllm, else 8)",
    )
    budget.add_argument("--format", metavar="NAME", help="of the weights, such as fp8 or q4_k")
    budget.add_argument("--size", help="the most that the file may take, such as 90MB or 4GiB")
    budget.add_argument(
        "--latency", type=float, metavar="SHARE", help="of the dense model's time, such as 0.5"
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="for a language model, optional: .txt, .jsonl, .json or .parquet; otherwise a "
        "folder of images or of sound, or a table of texts or of pairs of them",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="of the experiment, as in device=cpu"
    )


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest:  # argparse leaves `key=value` arguments unparsed if they follow an option
        if not hasattr(args, "overrides") or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        args.overrides += rest
    return args


def main() -> int:
    parse()
    from nni_compress import cli

    return cli.main()
