"""Cuts a pass's ops into jobs and runs them on a team of threads."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from briskgate.runners.cpu.builder import Phase
from briskgate.runners.cpu.compiler import Execute
from briskgate.runners.cpu.kernels.attention import Attend
from briskgate.runners.cpu.kernels.convolution import Convolve
from briskgate.runners.cpu.kernels.execute import KINDS, OP_SLOTS, STEPS, Op, RowOp
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import aligned_zeros, to_slots
from briskgate.runners.cpu.kernels.recurrence import Recur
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
        phases: Sequence[Phase],
        team: Team,
        scratch_length: int,
        *,
        has_adapters: bool = False,
    ) -> None:
        phases = phases if has_adapters else [phase.without_adapters() for phase in phases]
        self._execute = execute
        self._threads = team.size
        self._team = team
        self._phases = phases
        self._scratch = [aligned_zeros((scratch_length,), np.float32) for _ in range(team.size)]
        self._stages = [_stage_lengths(phase.ops) for phase in phases]
        self._plans: dict[tuple[int, int], np.ndarray] = {}  # by phase and rows
        rows = [
            [KINDS.index(type(op)), phase.is_for_outputs, length, *to_slots(op)]
            for index, phase in enumerate(phases)
            for op, length in zip(phase.ops, self._stages[index], strict=True)
        ]
        self._ops = np.array([row + [0] * (OP_SLOTS - len(row)) for row in rows], np.int64)

    def run(self, all_rows: Step, output_rows: Step) -> None:
        jobs = []
        for index, phase in enumerate(self._phases):
            step = output_rows if phase.is_for_outputs else all_rows
            if step.rows:
                for lookup, buffer in phase.lookups.items():
                    buffer[: step.rows] = lookup(step.tokens)
                fixed, kv_heads, tilings = self._plan(index, step.rows)
                jobs.append(fixed + kv_heads * np.diff(step.tile_starts, append=0)[tilings])
        ends = np.concatenate(jobs).cumsum()
        slots = np.concatenate([[0] * STEPS, to_slots(all_rows), to_slots(output_rows), [0], ends])

        # A late helper may enter after this call returns. It finds no job left, and reads
        # only `slots`, which its closure keeps alive.
        def work(member: int) -> None:
            scratch = self._scratch[member].ctypes.data
            self._execute(self._ops.ctypes.data, len(ends), slots.ctypes.data, scratch, member == 0)

        self._team.run(work)

    def _plan(self, phase: int, rows: int) -> np.ndarray:
        """[3, ops]: each one's jobs, and for attention its jobs for each tile, and its tiling."""
        if (phase, rows) not in self._plans:
            plan = [
                (0, op.heads.kv_heads, op.tiling)
                if isinstance(op, Attend)
                else (self._jobs(op, rows) if length else 0, 0, 0)
                for op, length in zip(self._phases[phase].ops, self._stages[phase], strict=True)
            ]
            self._plans[phase, rows] = np.array(plan).T
        return self._plans[phase, rows]

    def _jobs(self, op: Op, rows: int) -> int:
        splits = min(4, 1 + rows // ROWS_PER_SPLIT)
        if isinstance(op, RowOp):
            return min(rows, splits * self._threads)
        if isinstance(op, Convolve | Recur):
            return min(op.tiles.total, splits * self._threads)
        if not isinstance(op, Matmul):
            return 1
        matrices = min(len(op.weights), rows * op.top_k) if op.top_k else 1
        size = matrices * op.panels * op.weights.strides[-2]
        each = max(splits, size // (MATMUL_JOB_BYTES * self._threads))
        return int(min(matrices * -(-op.panels // STACK_PANELS), each * self._threads))


def _stage_lengths(ops: Sequence[Op]) -> list[int]:
    """For each op, the number of ops in the stage that it starts, or 0."""
    lengths = []
    for is_by_row, run in groupby(ops, lambda op: isinstance(op, RowOp)):
        count = len(list(run))
        lengths += [count] + [0] * (count - 1) if is_by_row else [1] * count
    return lengths
