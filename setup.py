"""The metadata is in pyproject.toml. This adds the sparse kernel, if it can be compiled."""

from setuptools import Extension, setup

kernel = Extension(
    "nni_compress.kernels.sparse._kernel",
    sources=["nni_compress/kernels/sparse/kernel.c"],
    depends=["nni_compress/kernels/sparse/tile.h"],
    extra_compile_args=["-O3", "-ffp-contract=fast"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
