import json
import subprocess
import sys

from tests.support import environment


def result_in(folder):
    """`result.json` without what differs from run to run."""
    result = json.loads((folder / "result.json").read_text())
    for side in ("dense", "compressed"):
        assert result[side].pop("latency_ms") > 0
    del result["versions"], result["load"]
    return result


def start(*args, **options):
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "nni_compress", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment(), **pipes, **options)


def halving(epoch):
    return 0.5**epoch
