"""Progress bars for terminals and notebooks.

They are hidden when the output goes to a log, where callers print plain lines instead.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], title: str, unit: str = "batch") -> tqdm[_Item]:
    """Iterate with a bar that disappears afterwards."""
    from tqdm.auto import tqdm

    is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(items, title, unit=unit, leave=False, disable=not is_watched)
