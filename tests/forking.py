"""Running a program in a new process, without waiting for its libraries to be imported.

The process is forked from a server that has imported them once. The server never imports our
package, so the program starts with none of its state.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[1]
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["torch._dynamo", "torch.onnx", "onnxscript", "lightning", "transformers.trainer"]
)


def _run(args, cwd, folder):
    assert "nni_compress" not in sys.modules
    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    warnings.filterwarnings("error", category=UserWarning, module="__main__")
    sys.argv = args[1:] if args[0] == "-m" else args
    sys.path[:0] = [str(cwd if args[0] in ("-c", "-m") else Path(args[0]).parent), str(ROOT)]
    if args[0] == "-c":
        exec(sys.argv.pop(1), {"__name__": "__main__"})
    elif args[0] == "-m":
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(args[0], run_name="__main__")


def run_forked(*args, cwd=ROOT):
    """Run a script, `-c` code or an `-m` module, and return what it printed.

    A warning that points at the program is an error. A program that starts Python again, or that
    checks what is imported, needs `run_python` instead.
    """
    with tempfile.TemporaryDirectory() as name:
        process = _SERVER.Process(target=_run, args=(list(map(str, args)), cwd, Path(name)))
        process.start()
        process.join()
        assert process.exitcode == 0, Path(name, "2").read_text()
        return Path(name, "1").read_text()
