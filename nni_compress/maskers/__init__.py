"""What to cut: scores, patterns and selection. Importing a masker's module registers it."""

from nni_compress.maskers import (  # noqa: F401
    activation,
    fpgm,
    level,
    nearly_diagonal,
    norm,
    random,
    slim,
    taylor,
)
from nni_compress.maskers.calibrated import refit, refit_filter, sparsegpt, wanda  # noqa: F401
