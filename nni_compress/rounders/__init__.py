"""How to round weights to integers. The built-in rounders can be subclassed."""

from nni_compress.rounders.gptq import GPTQRounder
from nni_compress.rounders.nearest import NearestRounder
from nni_compress.rounders.refit import RefitRounder

__all__ = ["GPTQRounder", "NearestRounder", "RefitRounder"]
