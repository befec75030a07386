"""Cuts a list of ops into jobs and runs them on a team of threads."""

from collections.abc import Sequence

import numpy as np

from briskgate.runners.cpu.compiler import Execute
from briskgate.runners.cpu.kernels.attention import Attend
from briskgate.runners.cpu.kernels.execute import KINDS, STAGE_SLOTS, STEP, Op
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import aligned_zeros, to_slots
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS
from briskgate.runners.cpu.kernels.step import Step
from briskgate.runners.cpu.team import Team

# Long jobs stream weights best, and short ones leave least for the last thread to finish.
MATMUL_JOB_BYTES = 256 * 1024
ROWS_PER_SPLIT = 8


class Program:
    def __init__(
        self,
        execute: Execute,
        body: Sequence[Op],
        head: Sequence[Op],
        threads: int,
        scratch_length: int,
    ) -> None:
        self._execute, self._threads, self._team = execute, threads, Team(threads)
        self._ops, self._body_length = [*body, *head], len(body)
        self._scratch = [aligned_zeros((scratch_length,), np.float32) for _ in range(threads)]
        self._stages = np.zeros((len(self._ops), STAGE_SLOTS), np.int64)
        for index, op in enumerate(self._ops):
            slots = [KINDS.index(type(op)), index >= len(body), *to_slots(op)]
            self._stages[index, : len(slots)] = slots

        def of_each(kind: type[Op], measure: str) -> np.ndarray:
            return np.array([getattr(op, measure) if type(op) is kind else 0 for op in self._ops])

        self._panels, self._kv_heads = of_each(Matmul, "panels"), of_each(Attend, "kv_heads")
        self._by_row = (self._panels == 0) & (self._kv_heads == 0)
        self._bytes = np.array([op.weights.nbytes if type(op) is Matmul else 0 for op in self._ops])

    def run(self, step: Step) -> None:
        stages = len(self._ops) if step.outputs else self._body_length
        slots = np.concatenate([[0] * STEP, to_slots(step), [0], np.cumsum(self._jobs(step))])

        # A late helper may enter after this call returns. It finds no job left, and reads
        # only `slots`, which its closure keeps alive.
        def work(member: int) -> None:
            scratch = self._scratch[member].ctypes.data
            self._execute(self._stages.ctypes.data, stages, slots.ctypes.data, scratch, member == 0)

        self._team.run(work)

    def _jobs(self, step: Step) -> np.ndarray:
        """How many jobs each stage is cut into."""
        splits = min(4, 1 + step.rows // ROWS_PER_SPLIT)
        each = np.maximum(splits, self._bytes // (MATMUL_JOB_BYTES * self._threads))
        matmuls = np.minimum(-(-self._panels // STACK_PANELS), each * self._threads)
        by_row = self._by_row * min(step.rows, splits * self._threads)
        return np.asarray(matmuls + by_row + self._kv_heads * step.tiles)
