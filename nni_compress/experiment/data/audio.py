"""Read sound files, and make a speech model's inputs from them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nni_compress.errors import ConfigError
from nni_compress.execution.models import clean_copy
from nni_compress.experiment.data.table import Row
from nni_compress.layers.pretrained import quietly
from nni_compress.support.extras import require

# libsndfile can't read the last three, but an error is better than silently skipping the files.
_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".m4a", ".aac", ".wma"}
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 30
_TOKENS = 32  # of each transcript


def is_audio(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


def read_clip(row: Row, rate: int) -> np.ndarray:
    """Return the start of a file as one channel, at a sampling rate."""
    library = require("soundfile", extra="audio", purpose="reading sound")
    signal = require("scipy.signal", extra="audio", purpose="reading sound")
    try:
        with library.SoundFile(row.input) as file:
            own = file.samplerate
            channels = file.read(_MOST_SECONDS * own, "float32", always_2d=True)
        if len(channels) < _LEAST_SECONDS * own or not np.isfinite(channels).all():
            raise ValueError(f"it is shorter than {_LEAST_SECONDS} seconds, or holds NaN")
    except (RuntimeError, ValueError) as error:
        reason = getattr(error, "error_string", error)
        raise ConfigError(
            f"{row.place}: can't read the sound {row.input!r} ({reason}); save it as WAV or FLAC, "
            "or remove it"
        ) from None
    return np.asarray(signal.resample_poly(channels.mean(1), rate, own), np.float32)


class Listener:
    """Makes a batch from sound files. A decoder is given what the dense model hears in each."""

    def __init__(self, model: Any, extractor: Any) -> None:
        self.rate, self._extractor = extractor.sampling_rate, extractor
        self._transcriber = clean_copy(model).eval() if model.config.is_encoder_decoder else None
        self._heard: dict[Row, Tensor] = {}

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        clips = [read_clip(row, self.rate) for row in rows]
        if self._transcriber is None:  # padding would be calibrated on as if it were speech
            shortest = min(map(len, clips))
            return self._features([clip[:shortest] for clip in clips])
        tokens = list(map(self._transcript, rows, clips))
        shortest = min(map(len, tokens))
        ids = torch.stack([each[:shortest] for each in tokens])
        return self._features(clips) | {"decoder_input_ids": ids}

    def _features(self, clips: list[np.ndarray]) -> dict[str, Tensor]:
        has_own_length = hasattr(self._extractor, "n_samples")  # as Whisper's 30 seconds
        padding = "max_length" if has_own_length else "longest"
        options = {"sampling_rate": self.rate, "padding": padding, "return_tensors": "pt"}
        return dict(self._extractor(clips, **options))

    def _transcript(self, row: Row, clip: np.ndarray) -> Tensor:
        if row not in self._heard:
            options = {"max_new_tokens": _TOKENS, "do_sample": False, "num_beams": 1}
            with quietly():
                result = self._transcriber.generate(  # type: ignore[union-attr]
                    **self._features([clip]), **options, return_dict_in_generate=True
                )
            self._heard[row] = result["sequences"][0].clone()
        return self._heard[row]
