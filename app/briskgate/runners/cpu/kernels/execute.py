"""The loop that every thread runs through a forward pass.

A pass is a list of stages, each cut into jobs that are numbered straight through. A thread takes
the next number and waits until all jobs of earlier stages are done. Threads wait for work, never
for each other, so one that wakes late or loses its core to the gateway just does fewer jobs.

Most ops work on each row alone. A run of those is one stage, so a row stays on one core for it.
"""

from typing import get_args

from numba import float32, int8, int64

from briskgate.runners.cpu.kernels.activate import (
    Activate,
    GateRow,
    SoftCap,
    activate,
    gate_row,
    soft_cap,
)
from briskgate.runners.cpu.kernels.attention import Attend, Merge, attend, merge
from briskgate.runners.cpu.kernels.convolution import Convolve, convolve
from briskgate.runners.cpu.kernels.embed import Embed, embed
from briskgate.runners.cpu.kernels.experts import (
    ActivateSlots,
    Combine,
    Route,
    Scatter,
    activate_slots,
    combine,
    route,
    scatter,
)
from briskgate.runners.cpu.kernels.jit import kernel, pasted
from briskgate.runners.cpu.kernels.kv_cache import StoreKv, store_kv
from briskgate.runners.cpu.kernels.lora import Adapt, adapt
from briskgate.runners.cpu.kernels.matmul import STREAM_AHEAD, Matmul, first_weights
from briskgate.runners.cpu.kernels.memory import (
    CACHE_LINE,
    Bytes,
    Floats,
    Longs,
    call_routine,
    from_slots,
    increment,
    observe,
    pause,
    pointer,
    prefetch,
    slot_count,
    yield_cpu,
)
from briskgate.runners.cpu.kernels.normalize import Normalize, normalize
from briskgate.runners.cpu.kernels.recurrence import (
    Discretize,
    GatedNorm,
    Recur,
    discretize,
    gated_norm,
    recur,
)
from briskgate.runners.cpu.kernels.residual import Add, Gather, Scale, add, gather, scale
from briskgate.runners.cpu.kernels.shortlist import Rescore, rescore
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS
from briskgate.runners.cpu.kernels.step import Step

RowOp = (
    Embed
    | Normalize
    | StoreKv
    | Merge
    | Discretize
    | GatedNorm
    | Activate
    | GateRow
    | Scatter
    | ActivateSlots
    | Combine
    | Add
    | Scale
    | Gather
    | Rescore
    | Adapt
    | SoftCap
)
Op = Matmul | Attend | Convolve | Recur | Route | RowOp
KINDS = get_args(Op)
(
    MATMUL,
    ATTEND,
    CONVOLVE,
    RECUR,
    ROUTE,
    EMBED,
    NORMALIZE,
    STORE_KV,
    MERGE,
    DISCRETIZE,
    GATED_NORM,
    ACTIVATE,
    GATE_ROW,
    SCATTER,
    ACTIVATE_SLOTS,
    COMBINE,
    ADD,
    SCALE,
    GATHER,
    RESCORE,
    ADAPT,
    SOFT_CAP,
) = range(len(KINDS))

# An op is a row of slots: its kind, which of the two steps it is for, how many ops the stage that
# it starts has, and then its fields.
KIND, STEP_INDEX, STAGE_OPS, FIELDS = range(4)
OP_SLOTS = FIELDS + max(map(slot_count, KINDS))

# A pass is a run of slots: two counters on cache lines of their own, the two steps, then the number
# of each op's first job, and last the total.
TAKEN, DONE, STEPS = 0, 16, 32
STEP_SLOTS = len(Step._fields)
FIRST_JOBS = STEPS + 2 * STEP_SLOTS

SPINS_BEFORE_YIELD = 500
IDLE_PREFETCH = 64 * 1024 // STACK_PANELS  # bytes


@pasted
def run_on_row(kind: int, op: Longs, step: Step, row: int, scratch: Floats) -> None:
    if kind == NORMALIZE:
        normalize(from_slots(Normalize, op), row, scratch)
    elif kind == ACTIVATE:
        activate(from_slots(Activate, op), row, scratch)
    elif kind == STORE_KV:
        store_kv(from_slots(StoreKv, op), step, row, scratch)
    elif kind == MERGE:
        merge(from_slots(Merge, op), step, row, scratch)
    elif kind == ADD:
        add(from_slots(Add, op), row, scratch)
    elif kind == DISCRETIZE:
        discretize(from_slots(Discretize, op), row)
    elif kind == GATED_NORM:
        gated_norm(from_slots(GatedNorm, op), row, scratch)
    elif kind == GATE_ROW:
        gate_row(from_slots(GateRow, op), row)
    elif kind == SCATTER:
        scatter(from_slots(Scatter, op), row)
    elif kind == ACTIVATE_SLOTS:
        activate_slots(from_slots(ActivateSlots, op), row, scratch)
    elif kind == COMBINE:
        combine(from_slots(Combine, op), row)
    elif kind == SCALE:
        scale(from_slots(Scale, op), row)
    elif kind == EMBED:
        embed(from_slots(Embed, op), step, row, scratch)
    elif kind == GATHER:
        gather(from_slots(Gather, op), step, row)
    elif kind == ADAPT:
        adapt(from_slots(Adapt, op), step, row, scratch)
    elif kind == RESCORE:
        rescore(from_slots(Rescore, op), row, scratch)
    else:
        soft_cap(from_slots(SoftCap, op), row)


@pasted
def run_job(stage: Longs, step: Step, job: int, jobs: int, scratch: Floats) -> None:
    if stage[KIND] == MATMUL:
        routine = from_slots(Matmul, stage + FIELDS).routine
        call_routine(routine, stage + FIELDS, step.rows, job, jobs)
    elif stage[KIND] == ATTEND:
        attend(from_slots(Attend, stage + FIELDS), step, job, scratch)
    elif stage[KIND] == CONVOLVE:
        convolve(from_slots(Convolve, stage + FIELDS), step, job, jobs)
    elif stage[KIND] == RECUR:
        recur(from_slots(Recur, stage + FIELDS), step, job, jobs, scratch)
    elif stage[KIND] == ROUTE:
        route(from_slots(Route, stage + FIELDS), step.rows, scratch)
    else:
        for row in range(step.rows * job // jobs, step.rows * (job + 1) // jobs):
            for index in range(stage[STAGE_OPS]):
                op = stage + index * OP_SLOTS
                run_on_row(op[KIND], op + FIELDS, step, row, scratch)


@kernel
def wait_for(done: Longs, count: int, weights: Bytes, apart: int, wanted: int) -> None:
    """Wait until `count` jobs are done, using the time to fetch `wanted` bytes of weights, and as
    many that lie `apart` from those."""
    fetched, spins = 0, 0
    while fetched < min(wanted, STREAM_AHEAD) or observe(done) < count:
        if fetched < wanted:
            prefetch(weights + fetched)
            prefetch(weights + fetched + apart)
            fetched += CACHE_LINE
        elif spins < SPINS_BEFORE_YIELD:
            pause()
            spins += 1
        else:  # the thread that we wait for may need this core
            yield_cpu()


def execute(ops_at: int, count: int, pass_at: int, scratch_at: int, to_the_end: bool) -> None:
    """Do jobs until none is left, and with `to_the_end` wait for the other threads' too."""
    ops = pointer(ops_at, int64)
    slots = pointer(pass_at, int64)
    first_jobs = slots + FIRST_JOBS
    scratch = pointer(scratch_at, float32)
    nothing = pointer(0, int8)
    index = 0
    number = increment(slots + TAKEN)
    while number < first_jobs[count]:
        while number >= first_jobs[index + 1]:
            index += 1
        stage = ops + index * OP_SLOTS
        step = from_slots(Step, slots + STEPS + stage[STEP_INDEX] * STEP_SLOTS)
        first = first_jobs[index]
        job = number - first
        jobs = first_jobs[index + 1] - first
        if stage[KIND] == MATMUL:
            weights, apart = first_weights(from_slots(Matmul, stage + FIELDS), job, jobs)
            wait_for(slots + DONE, first, weights, apart, IDLE_PREFETCH)
        else:
            wait_for(slots + DONE, first, nothing, 0, 0)
        run_job(stage, step, job, jobs, scratch)
        increment(slots + DONE)
        number = increment(slots + TAKEN)
    if to_the_end:
        wait_for(slots + DONE, first_jobs[count], nothing, 0, 0)
