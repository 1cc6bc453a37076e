"""These tests need a CUDA GPU. They run with TF32 allowed, as most training scripts have it."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _gpu_with_tf32():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.set_float32_matmul_precision("high")
    yield
    after = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    assert (after, torch.backends.cudnn.enabled) == ("high", True)
