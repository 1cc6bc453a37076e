"""The `nni-compress` command.

Its exit code is 0 on success, 2 for bad input, and 1 for any other failure.
"""

from __future__ import annotations

import argparse
import errno
import io
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from nni_compress import __version__
from nni_compress.errors import ConfigError
from nni_compress.execution.ranks import OtherRankError
from nni_compress.experiment.commands import check_experiment, load_experiment, run_experiment
from nni_compress.experiment.exports import FailedExportError
from nni_compress.experiment.job import make_job
from nni_compress.experiment.reading.secrets import hidden
from nni_compress.experiment.reading.yaml_file import with_line_numbers
from nni_compress.experiment.report.inspection import describe_file, describe_model
from nni_compress.support.files import write_text
from nni_compress.training.loop import DivergedError

_DEMO = Path(__file__).parent / "experiment" / "demo.yaml"
_TEMPLATES = {"demo": _DEMO} | {
    name: _DEMO.parent / "templates" / f"{name}.yaml"
    for name in ("images", "text", "language-model")
}
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _run(args: argparse.Namespace) -> None:
    spec = load_experiment(args.file, args.overrides)
    with with_line_numbers(args.file):
        run_experiment(spec, args.out, name=args.file.stem, resume=args.resume)


def _demo(args: argparse.Namespace) -> None:
    # The demo runs on one CPU thread. Its network is so small that a GPU would mostly wait for
    # kernel launches, and several threads would mostly wait for each other. With threads it takes
    # twenty times as long if another program is using one of the cores.
    torch.set_num_threads(1)
    args.overrides.insert(0, "device=cpu")
    _run(args)


def _check(args: argparse.Namespace) -> None:
    spec = load_experiment(args.file, args.overrides)
    with with_line_numbers(args.file):
        check_experiment(spec)
    print(f"{args.file} is valid")


def _inspect(args: argparse.Namespace) -> None:
    if args.file.suffix.lower() in (".yaml", ".yml"):
        print(describe_model(make_job(load_experiment(args.file), download=False)))
    else:
        print(describe_file(args.file))


def _init(args: argparse.Namespace) -> None:
    if args.file.exists():
        raise ConfigError(f"{str(args.file)!r} exists already; give init another name")
    write_text(args.file, _TEMPLATES[args.template].read_text(encoding="utf-8"))
    advice = "Run it" if args.template == "demo" else "Fill in data.train, and run it"
    print(f"Wrote {args.file}. {advice} with: nni-compress run {args.file}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nni-compress", description="Compress PyTorch models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run an experiment")
    check = commands.add_parser("check", help="check an experiment, without training")
    init = commands.add_parser("init", help="write an experiment to start from")
    demo = commands.add_parser("demo", help="prune and quantise a small network on the 8x8 digits")
    inspect = commands.add_parser("inspect", help="list a model's layers and groups, or tensors")
    inspect.set_defaults(action=_inspect)
    inspect.add_argument("file", type=Path, help="an experiment (.yaml), or a saved model")
    run.set_defaults(action=_run)
    check.set_defaults(action=_check)
    init.set_defaults(action=_init)
    demo.set_defaults(action=_demo, file=_DEMO)

    init.add_argument("file", type=Path, nargs="?", default=Path("experiment.yaml"))
    init.add_argument(
        "--template", choices=_TEMPLATES, default="demo", help="the kind of model (default: demo)"
    )
    for command in (run, check):
        command.add_argument("file", type=Path, help="the experiment, in YAML")
    for command in (run, check, demo):
        command.add_argument(
            "overrides", nargs="*", metavar="key=value", help="as in stages.0.train.epochs=3"
        )
    for command in (run, demo):
        command.add_argument("--out", type=Path, help="folder for the results (default: in runs/)")
        command.add_argument("--resume", action="store_true", help="go on with a run that stopped")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or else the process's arguments, and return the exit code."""
    # Escape what the locale can't encode, so that printing a class label can't crash a run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest:  # argparse leaves `key=value` arguments unparsed if they follow an option
        if not hasattr(args, "overrides") or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        args.overrides += rest
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            args.action(args)
    except ConfigError as error:
        _tell("error", error)
        return 2
    except (DivergedError, FailedExportError, OtherRankError) as error:
        _tell("error", error)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) or getattr(error, "errno", None) in _DISK_IS_FULL:
            advice = ""
            if "resume" in args:  # only `run` and `demo` have this option
                advice = "; add --resume to go on from the last checkpoint"
            _tell("error", f"{str(error) or 'interrupted'}{advice}")
            return 1
        print(hidden(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return 0


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {hidden(message)}", file=sys.stderr)
