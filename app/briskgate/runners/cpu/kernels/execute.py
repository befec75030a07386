"""The loop that every thread runs through a forward pass.

A pass is a list of stages, each cut into jobs that are numbered straight through. A thread takes
the next number and waits until all jobs of earlier stages are done. Threads wait for work, never
for each other, so one that wakes late or loses its core to the gateway just does fewer jobs.
"""

from numba import float32, int8, int64

from briskgate.runners.cpu.kernels.activate import Activate, activate
from briskgate.runners.cpu.kernels.attention import Attend, Merge, attend, merge
from briskgate.runners.cpu.kernels.embed import Embed, embed
from briskgate.runners.cpu.kernels.jit import kernel, pasted
from briskgate.runners.cpu.kernels.kv_cache import Remember, remember
from briskgate.runners.cpu.kernels.matmul import STREAM_AHEAD, Matmul, first_weights, matmul
from briskgate.runners.cpu.kernels.memory import (
    CACHE_LINE,
    Bytes,
    Floats,
    Longs,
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
from briskgate.runners.cpu.kernels.residual import AddNormed, add_normed
from briskgate.runners.cpu.kernels.stacks import STACK_PANELS
from briskgate.runners.cpu.kernels.step import Step

Op = Embed | Normalize | Matmul | Remember | Attend | Merge | Activate | AddNormed
KINDS = (Embed, Normalize, Matmul, Remember, Attend, Merge, Activate, AddNormed)
EMBED, NORMALIZE, MATMUL, REMEMBER, ATTEND, MERGE, ACTIVATE, ADD_NORMED = range(len(KINDS))

# A stage is a row of slots: its kind, whether it covers only the output rows, then its op.
KIND, OUTPUTS_ONLY, OP = range(3)
STAGE_SLOTS = OP + max(map(slot_count, KINDS))

# A pass is a run of slots: two counters on cache lines of their own, the Step, then the number
# of each stage's first job, and last the total.
TAKEN, DONE, STEP = 0, 16, 32
FIRST_JOBS = STEP + len(Step._fields)

SPINS_BEFORE_YIELD = 500
IDLE_PREFETCH = 64 * 1024 // STACK_PANELS  # bytes


@pasted
def run_job(stage: Longs, step: Step, job: int, jobs: int, scratch: Floats) -> None:
    kind, op = stage[KIND], stage + OP
    rows = step.outputs if stage[OUTPUTS_ONLY] else step.rows
    if kind == MATMUL:
        matmul(from_slots(Matmul, op), rows, job, jobs)
    elif kind == ATTEND:
        attend(from_slots(Attend, op), step, job, scratch)
    else:
        for row in range(rows * job // jobs, rows * (job + 1) // jobs):
            if kind == NORMALIZE:
                source_row = step.output_rows[row] if stage[OUTPUTS_ONLY] else row
                normalize(from_slots(Normalize, op), source_row, row, scratch)
            elif kind == ACTIVATE:
                activate(from_slots(Activate, op), row, scratch)
            elif kind == ADD_NORMED:
                add_normed(from_slots(AddNormed, op), row, scratch)
            elif kind == MERGE:
                merge(from_slots(Merge, op), step, row, scratch)
            elif kind == REMEMBER:
                remember(from_slots(Remember, op), step, row, scratch)
            else:
                embed(from_slots(Embed, op), step, row, scratch)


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


def execute(stages_at: int, count: int, pass_at: int, scratch_at: int, to_the_end: bool) -> None:
    """Do jobs until none is left, and with `to_the_end` wait for the other threads' too."""
    stages, slots = pointer(stages_at, int64), pointer(pass_at, int64)
    step, first_jobs = from_slots(Step, slots + STEP), slots + FIRST_JOBS
    scratch, nothing = pointer(scratch_at, float32), pointer(0, int8)
    index, number = 0, increment(slots + TAKEN)
    while number < first_jobs[count]:
        while number >= first_jobs[index + 1]:
            index += 1
        stage, first = stages + index * STAGE_SLOTS, first_jobs[index]
        job, jobs = number - first, first_jobs[index + 1] - first
        if stage[KIND] == MATMUL:
            weights, apart = first_weights(from_slots(Matmul, stage + OP), job, jobs)
            wait_for(slots + DONE, first, weights, apart, IDLE_PREFETCH)
        else:
            wait_for(slots + DONE, first, nothing, 0, 0)
        run_job(stage, step, job, jobs, scratch)
        increment(slots + DONE)
        number = increment(slots + TAKEN)
    if to_the_end:
        wait_for(slots + DONE, first_jobs[count], nothing, 0, 0)
