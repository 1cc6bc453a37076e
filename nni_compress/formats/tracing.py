"""Running torch's exporters quietly, and saying in one line why one gave up."""

from __future__ import annotations

import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from nni_compress.formats.branches import name_of, users_frame


class ExportError(RuntimeError):
    """No file could be made that computes what the model does."""


def reason_of(error: BaseException, program: str) -> str:
    """Return one line from an exporter's error, whose own message may hold the whole graph."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = str(error).strip().partition("\n")[0]
    if found := re.search(r"(?:OpOverload\(op=|operator )'([\w.:]+)'", message):
        return f"{program} has no form for the operation {found[1]}"
    frames = traceback.extract_tb(error.__traceback__)
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return f"{name_of(users_frame(frames))}: the code depends on the values of its input"
    return f"{name_of(users_frame(frames))}: {type(error).__name__}: {message:.160}"


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the exporters' notes on their own internals. The comparison says whether it worked."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
