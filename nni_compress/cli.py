"""The `nni-compress` command, whose arguments are in `nni_compress_cli`.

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

from nni_compress.errors import ConfigError
from nni_compress.execution.ranks import OtherRankError
from nni_compress.experiment.commands import check_experiment, load_experiment, run_experiment
from nni_compress.experiment.exports import FailedExportError
from nni_compress.experiment.job import make_job
from nni_compress.experiment.one_file import compress_to, experiment_for
from nni_compress.experiment.reading.secrets import hidden
from nni_compress.experiment.reading.yaml_file import with_line_numbers
from nni_compress.experiment.report.inspection import describe_file, describe_model
from nni_compress.support.files import write_text
from nni_compress.training.loop import DivergedError
from nni_compress_cli import TEMPLATES, parse

_DEMO = Path(__file__).parent / "experiment" / "demo.yaml"
_TEMPLATES = {name: _DEMO.parent / "templates" / f"{name}.yaml" for name in TEMPLATES}
_TEMPLATES["demo"] = _DEMO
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
    args.file, args.overrides = _DEMO, ["device=cpu", *args.overrides]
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


def _compress(args: argparse.Namespace) -> None:
    given = {"bits": args.bits, "format": args.format, "bytes": args.size, "latency": args.latency}
    budget = {key: value for key, value in given.items() if value is not None}
    spec = experiment_for(args.model, args.out, args.runtime, budget, args.data, args.overrides)
    print(compress_to(spec, args.out, resume=args.resume))


_ACTIONS = {
    "compress": _compress,
    "run": _run,
    "demo": _demo,
    "check": _check,
    "inspect": _inspect,
    "init": _init,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or else the process's arguments, and return the exit code."""
    # Escape what the locale can't encode, so that printing a class label can't crash a run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            _ACTIONS[args.command](args)
    except ConfigError as error:
        _tell("error", error)
        return 2
    except (DivergedError, FailedExportError, OtherRankError) as error:
        _tell("error", error)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt) or getattr(error, "errno", None) in _DISK_IS_FULL:
            advice = ""
            if "resume" in args:
                advice = "; add --resume to go on from the last checkpoint"
            _tell("error", f"{str(error) or 'interrupted'}{advice}")
            return 1
        print(hidden(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return 0


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: {hidden(message)}", file=sys.stderr)
