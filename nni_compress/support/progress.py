"""Showing that long work is going on.

A terminal or a notebook gets bars that disappear afterwards. A log gets a plain line every few
seconds, and so nothing from a quick call. `TQDM_DISABLE=1` turns both off.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import Any, TypeVar

_Item = TypeVar("_Item")

_LINE_SECONDS = 8.0
_local = threading.local()


class Progress:
    """A piece of work, as a context. The outermost has a thread that keeps the display moving."""

    def __init__(self, title: str, total: int | None = None, unit: str = "step") -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done, self._detail = 0, ""
        self._bar: Any = None
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Progress:
        self._stack: list[Progress] = vars(_local).setdefault("stack", [])
        self._stream, self._ended = sys.stderr, threading.Event()
        self._stack.append(self)
        if os.environ.get("TQDM_DISABLE"):
            return self
        if self._stream.isatty() or "ipykernel" in sys.modules:
            from tqdm.auto import tqdm

            form = None if self._total else "{desc}: {elapsed}{postfix}"
            self._bar = tqdm(
                None,
                self._title,
                self._total,
                False,
                unit=self._unit,
                bar_format=form,
                delay=0.5,
                miniters=0,
                disable=False,
            )
        if len(self._stack) == 1:
            self._thread = threading.Thread(target=self._keep_showing, daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join()
        self._stack.remove(self)
        if self._bar is not None:
            self._bar.close()

    def advance(self) -> None:
        self._done += 1
        if self._bar is not None:
            self._bar.update()

    def describe(self, detail: str) -> None:
        """Say what is being done now."""
        self._detail = detail
        if self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)

    def __str__(self) -> str:
        count = f"{self._unit} {self._done + 1} of {self._total}" if self._total else ""
        return ", ".join(filter(None, [self._title, count, self._detail]))

    def _keep_showing(self) -> None:
        start = time.monotonic()
        while not self._ended.wait(_LINE_SECONDS if self._bar is None else 1):
            if self._bar is None:
                line = ": ".join(map(str, list(self._stack)))
                print(f"[{time.monotonic() - start:.0f} s] {line}", file=self._stream, flush=True)
            else:
                self._bar.update(0)


def progress(items: Iterable[_Item], title: str, unit: str = "batch") -> Iterator[_Item]:
    """Iterate over some items, and show how far that has got."""
    with Progress(title, length_hint(items) or None, unit) as work:
        for item in items:
            yield item
            work.advance()
