"""Distillation, which makes up for what the methods before it have cut."""

from __future__ import annotations

from nni_compress.layers.blocks import outermost_stacks
from nni_compress.search.methods.base import Cuts, Step, Subject, Work
from nni_compress.training.student import imitate


class Distillation(Step):
    name = "distillation"

    @classmethod
    def is_wanted(cls, subject: Subject) -> bool:
        return subject.goal.distill_steps > 0

    def apply(self, work: Work, cuts: Cuts) -> bool:
        if work.calibration is None or not work.is_cut:
            return False
        subject, start = self.subject, work.model
        names = (name for stack in outermost_stacks(subject.dense) for name in stack)
        blocks = {ours: name for name in names if (ours := work.rename(name))}
        work.model = imitate(
            start, subject.dense, blocks, subject.samples, subject.goal.distill_steps
        )
        return work.model is not start
