import json
import subprocess
import sys

from nni_compress.blockwise.folder import BlockFolder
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


def interrupt_at_block(count, monkeypatch):
    """Stop a run once, at the block of this count. Returns the indices of all that it tries."""
    write, written = BlockFolder.write_block, []

    def write_or_stop(*args):
        written.append(args[1])
        if len(written) == count:
            raise KeyboardInterrupt
        write(*args)

    monkeypatch.setattr(BlockFolder, "write_block", write_or_stop)
    return written
