"""Taking a model's pieces past a method, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from nni_compress.blockwise.folder import BlockFolder, Identity
from nni_compress.blockwise.pieces import Compress, Excerpt, Piece
from nni_compress.blockwise.replay import Recording, Replay
from nni_compress.blockwise.sample import Sample
from nni_compress.blockwise.shell import Shell
from nni_compress.calibration.data import Calibration, Split
from nni_compress.calibration.merging import MAX_BATCHES, at_most
from nni_compress.errors import ConfigError
from nni_compress.execution.batches import device_of, to_device
from nni_compress.execution.closeness import are_close
from nni_compress.execution.modes import evaluating
from nni_compress.execution.offloading import is_offloaded
from nni_compress.execution.outputs import predictions
from nni_compress.execution.tensors import index_tensors
from nni_compress.layers.blocks import is_inside
from nni_compress.profiling.fidelity import Fidelity, compare_outputs
from nni_compress.support.files import PathLike
from nni_compress.support.progress import Progress, progress
from nni_compress.surgery.probes import probe_of

_REMEDY = "load it into memory, and leave folder out"


class Finished(NamedTuple):
    model: nn.Module
    rows: list[Mapping[str, Any]]
    fidelity: Fidelity


class BlockByBlock:
    """Compresses a model while only one of its blocks is in memory.

    Attributes:
        names: Those of the blocks, in the order in which they run.
        hollow: A copy with zeros in its blocks, against which a `config_list` can be resolved.
    """

    def __init__(self, model: nn.Module, example: Any, data: Split) -> None:
        self._original, self._example, self._data = model, example, data
        has_gpu = is_offloaded(model) and torch.cuda.is_available()
        self._device = torch.device("cuda") if has_gpu else device_of(model)
        with Progress("finding the blocks"):
            self._observe()
            self._dense, self._changed = (Shell(model, self.names, self._device) for _ in "dc")
            self._check_replay()
        self.hollow = self._changed.model

    def paged(self) -> nn.Module:
        """Return a copy that runs as the model does, and holds a block's weights only then."""
        return Shell(self._original, self.names, self._device).paged()

    def _observe(self) -> None:
        """Run the real model, for its blocks in order, the modules after them, and its outputs."""
        model, run = self._original, probe_of(self._example)
        with evaluating(model):
            seen = Recording(model, lambda _: predictions(run(model)), keep=lambda _: None)
        if not seen.blocks:
            raise ConfigError(f"the model has no stack of blocks that each run once; {_REMEDY}")
        if not seen.outputs:
            raise ConfigError(f"the model returns no floating-point tensor to check; {_REMEDY}")
        self.names, self._expected = list(seen.blocks), to_device(seen.outputs, torch.device("cpu"))
        self._late = {n for n, m in model.named_modules() if seen.starts.get(m) == len(self.names)}

    @torch.no_grad()
    def _check_replay(self) -> None:
        """Make sure that the blocks, run one at a time, give the model's own outputs."""
        replay = Replay(self._dense.model, probe_of(self._example))
        try:
            for name in self.names:
                replay.advance(name, self._dense.block(name))
            actual = predictions(replay.finish())
        except ConfigError as error:
            raise ConfigError(f"run block by block, {error}; {_REMEDY}") from error
        except Exception as error:
            raise ConfigError(
                f"run by itself, a block fails with {error!r:.160}, as when it reads what earlier "
                f"blocks stored; {_REMEDY}"
            ) from error
        if not are_close(actual, self._expected, slack=10):
            raise ConfigError(
                "run block by block, the model gives other outputs, as when it reads what "
                f"earlier blocks returned or stored; {_REMEDY}"
            )

    def run(
        self, compress: Compress, folder: PathLike | None, settings: Mapping[str, Any]
    ) -> Finished:
        """Compress each piece, or resume doing so.

        Args:
            folder: Where finished blocks go. Without it they stay in memory.
            settings: All that `compress` depends on, as plain data.
        """
        fitted, held_out = self._samples(self._data.fitted), self._samples(self._data.held_out)
        example = Sample(self._example, probe_of(self._example), self._dense, self._changed)
        samples = [example, *fitted, *held_out]
        if folder is None:
            return self._run(compress, example, fitted, held_out, None)
        batches = [sample.batch for sample in samples]
        inputs = (sample.dense.arguments(self.names[0]) for sample in fitted)
        run = Identity(settings, batches, self._dense.tensors(), inputs, [*self._expected.values()])
        with (store := BlockFolder(folder, run)).lock():
            return self._run(compress, example, fitted, held_out, store)

    def _run(
        self,
        compress: Compress,
        example: Sample,
        fitted: list[Sample],
        held_out: list[Sample],
        store: BlockFolder | None,
    ) -> Finished:
        samples = [example, *fitted, *held_out]

        def piece(model: Excerpt, inputs: Callable[[Sample], Any], names: Any) -> Piece:
            return Piece(model, inputs(example), Calibration([*map(inputs, fitted)]), names, False)

        state = (store and store.read_state()) or {"finished": 0, "rows": [], "outputs": []}
        for sample, outputs in zip(samples, state["outputs"], strict=False):
            sample.dense.outputs, sample.changed.outputs = to_device(outputs, self._device)
        early, late = self._outside()
        around = Excerpt(dict(self.hollow.named_children()))
        _, rows = compress(piece(around, Sample.before_blocks, early))

        blocks = {}
        for index, name in enumerate(progress(self.names, "going through", "block")):
            if index >= state["finished"]:
                blocks[name], own = self._compress_block(name, compress, samples, len(fitted))
                outputs = [[each.dense.outputs, each.changed.outputs] for each in samples]
                state = {"finished": index + 1, "rows": [*state["rows"], *own], "outputs": outputs}
                if store:
                    store.write_block(index, blocks[name])
                    store.write_state(state)
            if store:
                blocks[name] = store.read_block(index, self._dense.block(name, is_empty=True))

        rows = [*rows, *state["rows"], *compress(piece(around, Sample.after_blocks, late))[1]]
        pairs = ((each.batch, each.changed.finish(), each.dense.finish()) for each in held_out)
        fidelity = compare_outputs(self._dense.model, pairs, self._data.source)
        return Finished(self._changed.filled(blocks), rows, fidelity)

    def _compress_block(
        self, name: str, compress: Compress, samples: Sequence[Sample], fitted: int
    ) -> tuple[nn.Module, Sequence[Mapping[str, Any]]]:
        """Return the finished block on the CPU, and take the samples past it."""
        excerpt = Excerpt({name: self._dense.block(name)})
        data = Calibration([sample.at_block(name) for sample in samples[1 : 1 + fitted]])
        example = samples[0].at_block(name, is_example=True)
        for sample in samples:
            sample.dense.advance(name, excerpt.get_submodule(name))
        result, rows = compress(Piece(excerpt, example, data, index_tensors(excerpt).keys(), True))
        for sample in samples:
            sample.changed.advance(name, result.get_submodule(name))
        return result.get_submodule(name).cpu(), rows

    def _samples(self, data: Calibration) -> list[Sample]:
        with evaluating(self._original):
            batches = data.batches_on(device_of(self._original))
            batches = at_most(MAX_BATCHES, batches, partial(data.run, self._original))
        return [
            Sample(batch, partial(data.run, batch=batch), self._dense, self._changed)
            for batch in (to_device(each, self._device) for each in batches)
        ]

    def _outside(self) -> tuple[list[str], list[str]]:
        """Divide the tensors outside the blocks into those that are used only after them, last."""
        early, late = list[str](), list[str]()
        for name, ref in index_tensors(self.hollow).items():
            if not is_inside(name, self.names):
                is_late = all(place.module_name in self._late for place in ref.places)
                (late if is_late else early).append(name)
        return early, late
