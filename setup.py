"""The metadata is in pyproject.toml. This adds the sparse kernel, if it can be compiled."""

import sysconfig

from setuptools import Extension, setup

# One wheel serves every Python from 3.10 on, but a free-threaded Python has no stable ABI.
is_stable = not sysconfig.get_config_var("Py_GIL_DISABLED")
kernel = Extension(
    "nni_compress.kernels.sparse._kernel",
    sources=["nni_compress/kernels/sparse/kernel.c"],
    depends=["nni_compress/kernels/sparse/tile.h"],
    extra_compile_args=["-O3", "-ffp-contract=fast"],
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if is_stable else [],
    py_limited_api=is_stable,
    optional=True,
)
setup(
    ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}} if is_stable else {}
)
