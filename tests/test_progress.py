import io
import sys
import threading

import pytest
import torch

import nni_compress as nc
from nni_compress.support import progress
from tests.support import mlp


class Log(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.was_written = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        super().write(text)
        if "compressing" in text:
            self.was_written.set()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_even_during_one_long_forward_pass(monkeypatch, is_terminal):
    def forward(model, batch):
        assert log.was_written.wait(60)
        return model(batch)

    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(sys, "stderr", log := Log(is_terminal))
    batches = list(torch.randn(4, 64, 8))
    nc.auto_compress(mlp(), batches[0], batches, macs=0.9, forward=forward)
    assert ("\r" in log.getvalue()) == is_terminal


def test_a_line_names_each_level_and_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.01)
    for is_off in (False, True):
        monkeypatch.setenv("TQDM_DISABLE", "1" if is_off else "")
        monkeypatch.setattr(sys, "stderr", log := Log(is_terminal=False))
        with progress.Progress("compressing"):
            for _ in progress.progress([0], "reading"):
                log.was_written.clear()
                assert log.was_written.wait(0.1 if is_off else 60) != is_off
        assert ("s] compressing: reading, batch 1 of 1" in log.getvalue()) != is_off
