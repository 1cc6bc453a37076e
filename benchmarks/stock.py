"""Calling a function in a new process in which this package can't be imported."""

import inspect
import json
import subprocess
import sys

_PROGRAM = """
import json, runpy, sys
sys.modules["nni_compress"] = None
from pathlib import Path
import numpy as np, onnxruntime, torch, transformers
{source}
print(json.dumps({name}(*json.loads(sys.argv[1]))))
"""


def without_package(function, *args):
    """Its source is run alone, so it may use only the modules above. Values travel as JSON."""
    program = _PROGRAM.format(source=inspect.getsource(function), name=function.__name__)
    command = [sys.executable, "-c", program, json.dumps(args, default=str)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])
