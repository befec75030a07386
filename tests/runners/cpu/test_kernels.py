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
from briskgate.runners.cpu.compiler import load_kernels
from briskgate.runners.cpu.kernels import activate, jit, vector
from briskgate.runners.cpu.kernels.attention import Attend, Merge, scratch_length
from briskgate.runners.cpu.kernels.embed import Embed
from briskgate.runners.cpu.kernels.kv_cache import Remember, page_length
from briskgate.runners.cpu.kernels.matmul import Matmul
from briskgate.runners.cpu.kernels.memory import pointer
from briskgate.runners.cpu.kernels.normalize import Normalize
from briskgate.runners.cpu.program import Program
from briskgate.runners.cpu.rounding import bits_of, pack_matrix
from briskgate.runners.cpu.runner import make_step


@pytest.fixture(scope="module")
def run(cache_dir):
    execute = load_kernels(cache_dir)

    def run(*ops, tokens, blocks=(0,), share=1, segment=256):
        step = make_step([Span(list(tokens), 0, list(blocks), 0)], share, segment)
        Program(execute, ops, [], 2, scratch_length(64, 1024)).run(step)

    return run


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unpack(packed):
    weights, scales = packed["weights"], packed["scales"]
    if bits_of(packed) == 4:
        nibbles = np.stack([(weights >> 4 * n) & 15 for n in range(4)], axis=3).astype(int)
        weights = np.where(nibbles < 8, nibbles, nibbles - 16).reshape(*packed.shape, 32, 16, 2)
        scales = scales.view(ml_dtypes.bfloat16).repeat(16, axis=2)
    else:
        scales = scales[:, :, None]
    restored = weights * scales[..., None].astype(np.float64)
    return restored.transpose(0, 3, 1, 2, 4).reshape(len(packed) * 16, -1)


def rounded_rows(rows, width):
    return np.zeros((rows, width), np.int16), np.zeros((rows, 1), np.float32)


def test_the_reported_instruction_set_is_the_one_emitted():
    @numba.njit("int32(int64)")
    def square(address):
        pairs = vector.load_pairs(pointer(address, int8))
        total = vector.add_pair_dot(vector.zeros(1, int32), pairs, pairs)
        return vector.lane_sum(vector.to_floats(total))

    numbers = np.arange(-16, 16, dtype=np.int8)
    assert square(numbers.ctypes.data) == (numbers.astype(int) ** 2).sum()
    lines = square.inspect_asm(square.signatures[0]).splitlines()
    # LLVM may fuse a product and a sum into one instruction, or take one apart.
    products = (re.search(r"(?:vpmaddwd|vpdpwssd).*([yz]mm)", line) for line in lines)
    widest = max((found[1] for found in products if found), default=None)
    assert (
        widest
        in {"avx512-vnni": ["zmm"], "avx2": ["ymm", "zmm"], "portable": [None]}[
            jit.instruction_set()
        ]
    )
    assert not (widest and os.environ.get("NUMBA_CPU_NAME") == "generic")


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
    packed, groups = pack_matrix(matrix, 4), matrix.reshape(-1, 32)
    steps = np.abs(groups).max(axis=1, keepdims=True) / 7 + 1e-30
    plain_error = np.mean((np.rint(groups / steps) * steps - groups) ** 2)
    assert np.mean((unpack(packed) - matrix) ** 2) < 0.75 * plain_error
    assert packed["weights"].nbytes == matrix.size / 2


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8, 11, 23])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_matmul(run, rows, accumulate, bits):
    packed, bias, y = pack_matrix(normal(48, 192), bits), normal(48), normal(rows, 48)
    x, scales = (normal(rows, 192) * 5000).astype(np.int16), np.abs(normal(rows, 1)) / 5000
    expected = (x * scales) @ unpack(packed).T + bias + y * accumulate
    run(Matmul(packed, bits, bias, 3, 192, x, scales, y, 48, accumulate), tokens=range(rows))
    np.testing.assert_allclose(y, expected, atol=1e-4)


def test_matmul_does_not_overflow_at_the_extremes(run):
    x, y = np.full((1, 128), -32767, np.int16), np.zeros((1, 16), np.float32)
    zero, one = np.zeros(16, np.float32), np.ones(1, np.float32)
    run(Matmul(pack_matrix(np.ones((16, 128))), 8, zero, 1, 128, x, one, y, 16, False), tokens=[0])
    np.testing.assert_allclose(y, -32767 * 128, rtol=1e-6)


@pytest.mark.parametrize("bits", [8, 4])
def test_embed(run, bits):
    table, x, (means, spreads) = pack_matrix(normal(40, 128), bits), normal(3, 128), normal(2, 128)
    ops = [Embed(table, bits, 128, means, spreads, by_position, x) for by_position in (False, True)]
    run(*ops, tokens=[39, 0, 17])
    rows = unpack(table) * spreads + means
    np.testing.assert_allclose(x, rows[[39, 0, 17]] + rows[:3], atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
def test_normalize(run, centered):
    x, (gain, bias), (out, scales) = normal(3, 128) + 2, normal(2, 128), rounded_rows(3, 128)
    x[:, 70:] = gain[70:] = bias[70:] = 0
    run(Normalize(x, 128, 70, gain, bias, 0.1, centered, out, scales), tokens=range(3))
    x[:, :70] -= x[:, :70].mean(axis=1, keepdims=True) * centered
    expected = x / np.sqrt((x**2).sum(axis=1, keepdims=True) / 70 + 0.1) * gain + bias * centered
    np.testing.assert_allclose(out * scales, expected, atol=2e-4)
    assert (np.abs(out).max(axis=1) == 32767).all()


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
    x, (out, scales) = normal(4, 1 + gated, 64), rounded_rows(4, 64)
    x *= np.float32([0, 1, 3, 100])[:, None, None]
    run(activate.Activate(x, 64, function, gated, out, scales), tokens=range(4))
    expected = np.vectorize(formula, [float])(x[:, 0].astype(float)) * (x[:, 1] if gated else 1)
    assert (np.abs(out * scales - expected) <= scales * 0.7).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_to_int16_does_not_hide_an_overflow(run, bad):
    x, (out, scales) = normal(2, 64), rounded_rows(2, 64)
    x[1, 9] = bad
    run(activate.Activate(x, 64, activate.RELU, False, out, scales), tokens=range(2))
    assert np.isnan(scales).ravel().tolist() == [False, True]


@pytest.mark.parametrize(("share", "window"), [(1, 99), (2, 1), (3, 16), (4, 20), (7, 99)])
@pytest.mark.parametrize("segment", [16, 32, 256])
def test_attention_over_scattered_blocks_full_of_stale_nans(run, share, window, segment):
    rows, width, heads = 41, 32, 2 * share
    qkv, angles = normal(rows, heads + 4, width), normal(rows, width // 2)
    turned = (qkv[..., :16] + 1j * qkv[..., 16:]) * np.exp(1j * angles)[:, None]
    queries, keys = turned[:, :heads], turned[:, heads : heads + 2].repeat(share, 1)
    scores = np.einsum("thd,shd->hts", queries, keys.conj()).real * 0.3
    age = np.arange(rows)[:, None] - np.arange(rows)
    weights = np.exp(scores) * ((age >= 0) & (age < window))
    weights /= weights.sum(axis=2, keepdims=True)
    expected = np.einsum("hts,shd->thd", weights, qkv[:, heads + 2 :].repeat(share, 1))

    cache = np.full((5, 2, page_length(width)), -1, np.int16)
    pages, moved = (cache, cache.shape[2], cache[0].size), normal(rows, heads, width)
    parts = np.full((3, rows, heads, width + 16), np.nan, np.float32)
    out, scales = rounded_rows(rows, heads * width)
    rotations = np.hstack([np.cos(angles), np.sin(angles)])
    run(
        Remember(qkv, 2, share, width, width, False, qkv, 0.0, True, rotations, moved, *pages),
        Attend(moved, 2, share, width, *pages, 0.3, window, segment, parts),
        Merge(parts, heads, width, window, segment, heads * width, out, scales),
        tokens=range(rows),
        blocks=[4, 0, 2],
        share=share,
        segment=segment,
    )
    np.testing.assert_allclose(out * scales, expected.reshape(rows, -1), atol=5e-4)
