"""The metadata is in pyproject.toml. This adds the C kernels, if they can be compiled."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

# One wheel serves every Python from 3.11 on, but a free-threaded Python has no stable ABI.
is_stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernels = [
    Extension(
        f"nni_compress.kernels.{name}._kernel",
        sources=[f"nni_compress/kernels/{name}/kernel.c"],
        depends=sorted(map(str, Path("nni_compress/kernels").rglob("*.h"))),
        extra_compile_args=["-O3", "-ffp-contract=fast"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if is_stable else [],
        py_limited_api=is_stable,
        optional=True,
    )
    for name in ("integer", "sparse")
]
setup(
    ext_modules=kernels, options={"bdist_wheel": {"py_limited_api": "cp311"}} if is_stable else {}
)
