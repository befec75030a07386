"""Typed decorators over Numba, and the facts about its target."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.registry import cpu_target
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they need none of Numba's reference counting.
OPTIONS = {"error_model": "numpy", "nogil": True, "_nrt": False, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that only other kernels call."""
    return cast(Function, njit(no_cpython_wrapper=True, **OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A kernel that is merged into its callers, so that its tiles stay in registers."""
    return cast(Function, njit(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function))


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR: it maps argument types to (signature, emitter)."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(definition))


def target() -> tuple[str, str, str]:
    """The triple, processor and features that code is compiled for. NUMBA_CPU_NAME sets them."""
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


def instruction_set() -> str:
    features = target()[2].split(",")
    if {"+avx512vnni", "+avx512bw"}.issubset(features):
        return "avx512-vnni"
    return "avx2" if "+avx2" in features else "portable"


def has_wide_registers() -> bool:
    """32 of a whole row each, where AVX2 has room for 8 rows."""
    return instruction_set() == "avx512-vnni"
