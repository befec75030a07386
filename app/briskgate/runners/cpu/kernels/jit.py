"""Typed decorators over Numba, and the facts about its target."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, TypeVar, cast

from llvmlite import binding
from numba import njit
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])
InstructionSet = Literal["avx512-vnni", "avx512", "avx-vnni", "avx2", "neon-dot", "portable"]

# Kernels never allocate, so they need none of Numba's reference counting.
OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False, "no_cfunc_wrapper": True}
BYTE_DOT = """
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, njit(no_cpython_wrapper=True, **OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel that is merged into its callers, so that its tiles stay in registers."""
    return cast(Function, njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function))


def pasted(function: Function) -> Function:
    """A large kernel with one caller. Numba makes machine code for each function together with all
    that it calls, so pasting this one into its caller saves doing that work once more."""
    return cast(Function, njit(inline="always", **OPTIONS)(function))


def named(closure: Function, variant: str) -> Function:
    """A symbol is a function's name and a count that each process starts anew. So variants that
    were compiled in different processes could share one, and then all would run the first loaded.
    A closure that is not inlined must therefore have its variant in its name."""
    closure.__qualname__ += f"_{variant}"
    return closure


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR: it maps argument types to (signature, emitter)."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(definition))


def target() -> tuple[str, str, str]:
    """The triple, processor and features that code is compiled for. NUMBA_CPU_NAME sets them."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


@cache
def instruction_set() -> InstructionSet:
    triple, processor, flags = target()
    if triple.startswith(("aarch64", "arm64")):
        return "neon-dot" if _has_sdot(triple, processor, flags) else "portable"
    features = flags.split(",")
    if "+avx512bw" in features:
        return "avx512-vnni" if "+avx512vnni" in features else "avx512"
    if "+avx2" in features:
        return "avx-vnni" if "+avxvnni" in features else "avx2"
    return "portable"


def has_wide_registers() -> bool:
    """AVX-512 has 32 registers of a whole row each. AVX2 and NEON have room for 8 rows."""
    return instruction_set() in ("avx512", "avx512-vnni")


def has_byte_dot() -> bool:
    """One instruction sums products of int8s, at twice the rate of those of int16s or more."""
    return instruction_set() in ("avx512-vnni", "avx-vnni", "neon-dot")


def _has_sdot(triple: str, processor: str, flags: str) -> bool:
    """An ARM processor's name can imply features that its flags omit, so LLVM is asked to compile
    a dot product of bytes."""
    machine = binding.Target.from_triple(triple).create_target_machine(processor, flags)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(BYTE_DOT))
