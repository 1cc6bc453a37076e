"""No index, however damaged, makes the sparse kernel leave its buffers."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from nni_compress.kernels.sparse import packing


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs GCC")
def test_damaged_indices_under_address_sanitizer(tmp_path):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(runtime).is_file():
        pytest.skip("GCC has no AddressSanitizer")
    flags = "-shared", "-fPIC", "-Og", "-fwrapv", "-fsanitize=address", "-o", "_kernel.so"
    source, headers = Path(packing.__file__).with_name("kernel.c"), sysconfig.get_path("include")
    subprocess.run(["gcc", *flags, "-I", headers, source], cwd=tmp_path, check=True)
    packed = packing.pack((torch.rand(300, 101) < 0.2).float())
    (tmp_path / "packed").write_bytes(pickle.dumps([each.numpy() for each in packed]))

    def run(shortfall):
        script = Path(__file__).with_name("damaged_indices.py")
        own = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, script, tmp_path / "packed", str(shortfall)]
        return subprocess.run(command, env=os.environ | own, capture_output=True, text=True)

    result = run(0)
    assert (result.returncode, result.stderr) == (0, "")
    ran, refused = map(int, result.stdout.split())
    assert min(ran, refused) > 50
    assert "heap-buffer-overflow" in run(1).stderr  # so the sanitizer does watch the kernel
