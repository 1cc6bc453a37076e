"""Running the integer kernel's code for Arm under QEMU, in place of this machine's."""

import ctypes
import shutil
import subprocess
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nni_compress.kernels import native
from nni_compress.kernels.integer import operators

ARM_DOT = native.INSTRUCTION_SETS.index("arm_dot")
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def use_arm(patch, folder):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"it needs {COMPILER} and {EMULATOR}")
    own, program = Path(__file__).with_name("arm"), folder / "kernel"
    includes = "-I", own, "-I", Path(native.__file__).parent
    flags = "-O3", "-ffp-contract=fast", "-static", "-o", program
    subprocess.run([COMPILER, *flags, *includes, own / "main.c"], check=True)

    class Launch:
        def __init__(self, function, instructions, shares, result, tensors, sizes):
            self.function, self.tensors, self.sizes = function, tensors, sizes

        def __call__(self, x, y):
            tensors = [x if x is None else x.contiguous(), y, *self.tensors]
            data = [b"" if t is None else ctypes.string_at(t.data_ptr(), t.nbytes) for t in tensors]
            values = [ARM_DOT, 1, 0, *[0] * len(data), *self.sizes]
            lengths = [0, 0, 0, *map(len, data), *[0] * len(self.sizes)]
            head = array("Q", [self.function, len(values), *values, *lengths]).tobytes()
            call = [EMULATOR, "-cpu", "cortex-a76", program]
            answer = subprocess.check_output(call, input=b"".join([head, *data]))
            y.copy_(torch.frombuffer(bytearray(answer[1:]), dtype=y.dtype).view(y.shape))
            return y if answer[0] else None

    kernel = SimpleNamespace(convolve=0, multiply=1, geometry=lambda _: (4, 8))
    patch.setattr(operators, "KERNEL", kernel)
    patch.setattr(operators, "Launch", Launch)
