"""Each kernel against a few lines of NumPy."""

import math
import os
import re

import ml_dtypes
import numba
import numpy as np
import pytest
from numba import int8, int32

from briskgate.engine.batch import Span
from briskgate.runners.cpu.builder import Phase
from briskgate.runners.cpu.compiler import load_kernels, load_matmul
from briskgate.runners.cpu.kernels import activate, dots, jit, vector
from briskgate.runners.cpu.kernels.activations import TILE_ROWS, Activations, buffer_bytes
from briskgate.runners.cpu.kernels.attention import Attend, Merge, scratch_length
from briskgate.runners.cpu.kernels.embed import Embed
from briskgate.runners.cpu.kernels.kv_cache import (
    HeadEncoding,
    Heads,
    Pages,
    StoreKv,
    page_length,
)
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import pointer, rows_of
from briskgate.runners.cpu.kernels.normalize import Normalize
from briskgate.runners.cpu.network import make_step
from briskgate.runners.cpu.program import Program
from briskgate.runners.cpu.rotation import HADAMARD, choose_factors
from briskgate.runners.cpu.rounding import bits_of, pack_matrix, pack_mxfp4
from briskgate.runners.cpu.team import Team

FORMS = [(8, 16), (8, 8), (4, 8)]  # the bits of the weights and of the activations
# For a product of int16s and one of int8s. LLVM may fuse a product and a sum, or take them apart.
INSTRUCTIONS = {
    "avx512-vnni": (r"(vpdpwssd|vpmaddwd).*zmm", r"vpdpbusd.*zmm"),
    "avx512": (r"vpmaddwd.*zmm", r"vpmaddubsw.*zmm"),
    "avx-vnni": (r"(vpdpwssd|vpmaddwd).*ymm", r"vpdpbusd.*ymm"),
    "avx2": (r"vpmaddwd.*ymm", r"vpmaddubsw.*ymm"),
    "neon-dot": (r"smull|smlal", r"sdot"),
    "portable": (r"mul|madd|mla", r"mul|madd|mla"),
}


@pytest.fixture(scope="module")
def run(cache_dir):
    execute = load_kernels(cache_dir)

    def with_routine(op):
        is_matmul = isinstance(op, Matmul)
        return op._replace(routine=load_matmul(cache_dir, op.weights.dtype)) if is_matmul else op

    def run(*ops, tokens, blocks=(0,), group=1, segment=256):
        step = make_step([Span(list(tokens), 0, list(blocks), 0)], [group], segment)
        phase = Phase(is_for_outputs=False)
        phase.ops += map(with_routine, ops)
        Program(execute, [phase], Team(2), scratch_length(64, 1024)).run(step, step)

    return run


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unpack(packed):
    """As it is stored, and so rotated if it is for int8 activations."""
    weights, scales = packed["weights"], packed["scales"]
    if bits_of(packed) == 4:
        weights = np.stack([weights & 15, weights >> 4], axis=3).astype(int) - 8
        weights = weights.reshape(*packed.shape, 16, 16, 4)
        scales = scales.view(ml_dtypes.bfloat16).repeat(8, axis=2)
    else:
        scales = scales[:, :, None]
    restored = weights * scales[..., None].astype(np.float64)
    return restored.transpose(0, 3, 1, 2, 4).reshape(len(packed) * 16, -1)


def rotated(x):
    return (x.reshape(len(x), -1, 64) @ HADAMARD).reshape(x.shape)


def room_for(rows, width, bits=16, factors=None):
    factors = np.ones(width, np.float32) if factors is None else factors
    return Activations(np.zeros(buffer_bytes(rows, width, bits), np.int8), bits, width, factors)


def read(x, rows):
    """Its levels, and the scale of each."""
    record = np.dtype([("levels", f"i{x.bits // 8}", 64), ("trailer", np.float32, 4)])
    tiles = x.records.view(record).reshape(-1, x.width // 64, TILE_ROWS)
    records = tiles.swapaxes(1, 2).reshape(-1, x.width // 64)[:rows]
    return records["levels"].reshape(rows, -1), records["trailer"][..., 0].repeat(64, axis=1)


def values(x, rows):
    return np.multiply(*read(x, rows), dtype=np.float64)


def rounding(x, out):
    return activate.Activate(
        activate.Function(activate.IDENTITY), rows_of(x), False, rows_of(x), out
    )


def test_the_reported_instruction_set_is_the_one_emitted():
    @numba.njit("int32(int64, int64)")
    def pairs(weights, x):
        left = dots.load_pairs(pointer(weights, int8))
        right = dots.load_pairs(pointer(x, int8))
        return vector.lane_sum(dots.add_pair_dot(vector.zeros(1, int32), left, right))

    @numba.njit("int32(int64, int64)")
    def quads(weights, x):
        left = dots.load_quads(pointer(weights, int8))
        right = dots.load_quads(pointer(x, int8))
        return vector.lane_sum(dots.add_quad_dot(vector.zeros(1, int32), left, right))

    weights, x = np.random.default_rng(0).integers(-127, 128, (2, 64), np.int8)
    addresses = (weights.ctypes.data, x.ctypes.data)
    assert pairs(*addresses) == weights[:32].astype(int) @ x[:32]
    assert quads(*addresses) == (weights.astype(int) + dots.quad_offset()) @ x
    for dot, pattern in zip((pairs, quads), INSTRUCTIONS[jit.instruction_set()], strict=True):
        assert re.search(pattern, dot.inspect_asm(dot.signatures[0]))
    assert jit.instruction_set() == os.environ.get("EXPECTED_KERNELS", jit.instruction_set())


def test_packing_rounds_each_weight_to_half_a_step():
    matrix = normal(1100, 70)
    matrix[5] = 0
    restored = unpack(pack_matrix(matrix))
    steps = np.abs(matrix).max(axis=1, keepdims=True) / 127
    assert (np.abs(restored[:1100, :70] - matrix) <= steps * 0.501).all()
    assert not restored[1100:].any()
    assert not restored[:, 70:].any()


def test_int4_takes_half_a_byte_and_its_search_beats_plain_rounding():
    matrix = normal(64, 256)
    matrix[5] = 0
    packed = pack_matrix(matrix, 4, np.ones(256, np.float32))
    groups = matrix.reshape(-1, 32)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 7 + 1e-30
    plain_error = np.mean((np.rint(groups / steps) * steps - groups) ** 2)
    assert np.mean((rotated(unpack(packed)) - matrix) ** 2) < 0.75 * plain_error
    assert packed["weights"].nbytes == matrix.size / 2


def product(run, matrix, x, form, factors, y=None, bias=None):
    """Returns y, the packed matrix and the rounded x."""
    weight_bits, x_bits = form
    packed = pack_matrix(matrix, weight_bits, factors if x_bits == 8 else None)
    rounded = room_for(*x.shape, x_bits, factors)
    outputs = len(matrix)
    bias = np.zeros(outputs, np.float32) if bias is None else bias
    out = np.full((len(x), outputs), np.nan, np.float32) if y is None else y.copy()
    op = Matmul(
        packed,
        weight_bits,
        bias,
        len(packed),
        packed[0].nbytes,
        rounded,
        rows_of(out),
        y is not None,
    )
    run(rounding(x, rounded), op, tokens=range(len(x)))
    return out, packed, rounded


@pytest.mark.parametrize("rows", [*range(1, 10), 23])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_matmul(run, rows, accumulate, form):
    matrix = normal(48, 192)
    x = normal(rows, 192)
    y = normal(rows, 48) if accumulate else None
    bias = normal(48)
    factors = choose_factors([matrix], np.abs(normal(192)))
    found, packed, rounded = product(run, matrix, x, form, factors, y, bias)
    rest = bias + (y if accumulate else 0)
    np.testing.assert_allclose(found, values(rounded, rows) @ unpack(packed).T + rest, atol=1e-4)
    error = np.std(found - rest - x @ matrix.T) / np.std(x @ matrix.T)
    assert error < {8: 0.015, 4: 0.13}[form[0]]


@pytest.mark.parametrize("rows", [1, 5, 23])
def test_mxfp4_weights_are_multiplied_exactly(run, rows):
    """Some runs lack FP4's largest values, or have only zeros."""
    rng = np.random.default_rng(rows)
    codes = rng.integers(0, rng.integers(1, 9, (48, 6, 1)), (48, 6, 32))
    magnitudes = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes]
    scales = rng.choice([-1, 1], codes.shape) * 2.0 ** rng.integers(-9, 3, (48, 6, 1))
    matrix = (magnitudes * scales).reshape(48, 192).astype(np.float32)
    packed = pack_mxfp4(matrix)
    x = room_for(rows, 192)
    y = np.zeros((rows, 48), np.float32)
    product = Matmul(packed, 4, np.zeros(48, np.float32), 3, packed[0].nbytes, x, rows_of(y), False)
    run(rounding(normal(rows, 192), x), product, tokens=range(rows))
    np.testing.assert_allclose(y, values(x, rows) @ matrix.T, atol=1e-4)
    assert packed["weights"].nbytes == matrix.size / 2


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_matmul_does_not_overflow_at_the_extremes(run, form, sign):
    """The rotation turns a lone value into a whole group of the highest level."""
    flat = np.ones((16, 128), np.float32)
    matrix = flat if form[1] == 16 else flat * (np.arange(128) % 64 == 0).astype(np.float32)
    found, _, rounded = product(run, matrix, sign * matrix[:1], form, np.ones(128, np.float32))
    assert (read(rounded, 1)[0] == sign * (2 ** (form[1] - 1) - 1)).all()
    np.testing.assert_allclose(found, sign * matrix[0].sum(), rtol=2**-8)  # a bfloat16 scale


def test_an_outlier_costs_its_int8_group_little_and_the_other_groups_nothing(run):
    x = normal(1, 128)
    x[0, 3] = 100
    out = room_for(1, 128, 8)
    run(rounding(x, out), tokens=[0])
    errors = (rotated(values(out, 1)) / 64 - x).reshape(2, 64).std(axis=1)
    unrotated_error = 100 / 127 / 12**0.5
    assert errors[0] < unrotated_error / 5
    assert errors[1] < 0.01


def test_factors_from_energies_lower_the_error_of_int4(run):
    strengths = np.where(np.arange(256) % 32 == 0, 30, 1).astype(np.float32)
    matrix = normal(64, 256)
    x = normal(16, 256) * strengths
    plain, weighed = (
        np.std(
            product(run, matrix, x, (4, 8), choose_factors([matrix], energies))[0] - x @ matrix.T
        )
        for energies in (None, strengths**2)
    )
    assert weighed < 0.6 * plain


@pytest.mark.parametrize("bits", [8, 4])
def test_embed(run, bits):
    table = pack_matrix(normal(40, 128), bits, np.ones(128, np.float32) if bits == 4 else None)
    x = normal(3, 128)
    means, spreads = normal(2, 128)
    ops = [Embed(table, bits, 128, means, spreads, by_position, x) for by_position in (False, True)]
    run(*ops, tokens=[39, 0, 17])
    rows = (rotated(unpack(table)) if bits == 4 else unpack(table)) * spreads + means
    np.testing.assert_allclose(x, rows[[39, 0, 17]] + rows[:3], atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
def test_normalize(run, centered):
    x = normal(3, 128) + 2
    gain, bias = normal(2, 128)
    out = room_for(3, 128)
    x[:, 70:] = gain[70:] = bias[70:] = 0
    run(Normalize(x, 128, 70, gain, bias, 0.1, centered, out), tokens=range(3))
    x[:, :70] -= x[:, :70].mean(axis=1, keepdims=True) * centered
    expected = x / np.sqrt((x**2).sum(axis=1, keepdims=True) / 70 + 0.1) * gain + bias * centered
    np.testing.assert_allclose(values(out, 3), expected, atol=2e-4)
    assert (np.abs(read(out, 3)[0]).max(axis=1) == 32767).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (activate.RELU, lambda x: max(x, 0)),
        (activate.SILU, lambda x: x / (1 + math.exp(-x))),
        (activate.GELU, lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        (activate.GELU_TANH, lambda x: x * (1 + math.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2),
    ],
)
def test_activate(run, function, formula, gated):
    x = normal(4, 1 + gated, 64)
    out = room_for(4, 64)
    x *= np.float32([0, 1, 3, 100])[:, None, None]
    op = activate.Activate(activate.Function(function), rows_of(x), gated, rows_of(x[:, -1]), out)
    run(op, tokens=range(4))
    expected = np.vectorize(formula, [float])(x[:, 0].astype(float)) * (x[:, 1] if gated else 1)
    assert (np.abs(values(out, 4) - expected) <= read(out, 4)[1] * 0.7).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("bits", [16, 8])
def test_rounding_does_not_hide_an_overflow(run, bad, bits):
    x = normal(2, 64)
    out = room_for(2, 64, bits)
    x[1, 9] = bad
    run(rounding(x, out), tokens=range(2))
    assert np.isfinite(read(out, 2)[1][:, 0]).tolist() == [True, False]


@pytest.mark.parametrize(("group", "window"), [(1, 99), (2, 1), (3, 16), (4, 20), (7, 99)])
@pytest.mark.parametrize("segment", [16, 32, 256])
def test_attention_over_scattered_blocks_full_of_stale_nans(run, group, window, segment):
    rows, width, heads = 41, 32, 2 * group
    qkv, angles = normal(rows, heads + 4, width), normal(rows, width // 2)
    turned = (qkv[..., :16] + 1j * qkv[..., 16:]) * np.exp(1j * angles)[:, None]
    queries, keys = turned[:, :heads], turned[:, heads : heads + 2].repeat(group, 1)
    scores = np.einsum("thd,shd->hts", queries, keys.conj()).real * 0.3
    age = np.arange(rows)[:, None] - np.arange(rows)
    weights = np.exp(scores) * ((age >= 0) & (age < window))
    weights /= weights.sum(axis=2, keepdims=True)
    expected = np.einsum("hts,shd->thd", weights, qkv[:, heads + 2 :].repeat(group, 1))

    cache = np.full((5, 2, page_length(width)), -1, np.int16)
    pages = Pages(cache, cache.shape[2], cache[0].size)
    moved = normal(rows, heads, width)
    shape = Heads(2, group, width, width)
    parts = np.full((3, rows, heads, width + 16), np.nan, np.float32)
    out = room_for(rows, heads * width)
    rotations = np.hstack([np.cos(angles), np.sin(angles)])
    rope = HeadEncoding(False, qkv, True, rotations)
    plain = rope._replace(rotary=False)
    run(
        StoreKv(rows_of(qkv), shape, 0.0, rope, rope, plain, moved, True, pages),
        Attend(moved, shape, 0, pages, 0.3, window, 0, segment, parts),
        Merge(parts, heads, width, window, segment, False, qkv, out, False, rows_of(qkv)),
        tokens=range(rows),
        blocks=[4, 0, 2],
        group=group,
        segment=segment,
    )
    np.testing.assert_allclose(values(out, rows), expected.reshape(rows, -1), atol=5e-4)
