"""Loads, stores and copies at integer addresses, for CPU kernels.

With these a Numba kernel takes the same arguments as its CUDA form, and is compiled once rather
than once for each dtype. None of them needs an aligned address.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import carray
from numba.core import cgutils, types
from numba.extending import intrinsic

from spanmem.device.kernels.cpu_compiler import jit

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile on first use, keep the result on disk, and run without the GIL."""
    return cast(_Function, jit(function))


def inlined(function: _Function) -> _Function:
    """Make a `kernel` that is inlined into other kernels' inner loops."""
    return cast(_Function, jit(function, forceinline=True))


def _access(word: Any) -> tuple[Any, Any]:
    """Return the intrinsics that load and store one type at an address."""

    def pointer(context: Any, builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, context.get_value_type(word).as_pointer())

    def load(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(pointer(context, builder, args[0]), align=1)

        return word(types.int64), emit

    def store(typing: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.store(args[1], pointer(context, builder, args[0]), align=1)

        return types.void(types.int64, word), emit

    return intrinsic(load), intrinsic(store)


load_i8, store_i8 = _access(types.int8)
load_i16, store_i16 = _access(types.int16)
load_i32, store_i32 = _access(types.int32)
load_i64, store_i64 = _access(types.int64)
load_f32, store_f32 = _access(types.float32)
load_f64, store_f64 = _access(types.float64)


def _word_at(builder: Any, words: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(words, ir.IntType(64).as_pointer()), [index])


def _load_word(typing: Any, words: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_at(builder, *args), align=1)

    return types.int64(types.int64, types.int64), emit


def _store_word(typing: Any, words: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _word_at(builder, *args[:2]), align=1)

    return types.void(types.int64, types.int64, types.int64), emit


load_word, store_word = intrinsic(_load_word), intrinsic(_store_word)
"""These index an array of int64. Given bare addresses, LLVM would vectorise with slow gathers."""


@inlined
def load_u8(address: int) -> int:
    """Load a byte as an int64, since Numba makes a float of a signed and an unsigned word."""
    byte: int = load_i8(address) & 255
    return byte


def _copy_bytes(typing: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(a, ir.IntType(8).as_pointer()) for a in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


copy_bytes = intrinsic(_copy_bytes)


def _prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])

    return types.void(types.int64), emit


prefetch = intrinsic(_prefetch)


def _high_product(typing: Any, a: Any, b: Any) -> Any:
    """Define the upper word of the product of two words, taken as unsigned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(a, wide) for a in args))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.int64, types.int64), emit


high_product = intrinsic(_high_product)


def _swap_bytes(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bswap(args[0])

    return types.int64(types.int64), emit


swap_bytes = intrinsic(_swap_bytes)


def _trailing_zeros(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


trailing_zeros = intrinsic(_trailing_zeros)


def _leading_zeros(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


leading_zeros = intrinsic(_leading_zeros)


def _count_bits(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


count_bits = intrinsic(_count_bits)


def _cast_to_pointer(typing: Any, address: Any) -> Any:
    """Define the pointer that ``numba.carray`` takes, to view a table of structs at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


_as_pointer = intrinsic(_cast_to_pointer)


@inlined
def records_at(address: int, count: int, dtype: Any) -> Any:
    """View a table of structs, whose dtype comes from `arguments.dtype_of`."""
    return carray(_as_pointer(address), count, dtype)
