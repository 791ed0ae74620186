"""Writing machine code as arithmetic on vectors.

numba takes a fifth of a second for each loop, and vectorises none that works in place. A function from here takes a few
milliseconds, so there can be one for each formula and layout, with no cache on disk.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import binding, ir

FLOAT = np.dtype(np.float32)
WORD = np.dtype(np.int64)
BOOL = np.dtype(bool)
_LANE = ir.IntType(32)

_engines: list[Any] = []  # Each owns the memory of one function.


def _operator(for_floats: str, for_integers: str, is_reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        operands = [self.code, self.like(other).code][:: -1 if is_reflected else 1]
        if self.dtype.kind == "f":  # Fusing a multiply and an add is the only liberty taken.
            return self._of(getattr(self.builder, for_floats)(*operands, flags=["contract"]))
        return self._of(getattr(self.builder, for_integers)(*operands))

    return apply


def _comparison(symbol: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        for_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = for_floats if self.dtype.kind == "f" else self.builder.icmp_signed
        return Value(self.builder, compare(symbol, self.code, self.like(other).code), BOOL)

    return apply


class Value:
    """A number, or a vector of them, in a function that is being written. Its operators append instructions."""

    __array_ufunc__ = None

    def __init__(self, builder: Any, code: Any, dtype: np.dtype) -> None:
        self.builder = builder
        self.code = code
        self.dtype = dtype
        self.width: int | None = getattr(code.type, "count", None)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", is_reflected=True)
    __truediv__ = _operator("fdiv", "sdiv")
    __rtruediv__ = _operator("fdiv", "sdiv", is_reflected=True)
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> "Value":
        return self._of(self.builder.fneg(self.code))

    def _of(self, code: Any) -> "Value":
        return Value(self.builder, code, self.dtype)

    def like(self, other: Any) -> "Value":
        """``other``, or for a number or a range, a constant of this one's type."""
        if isinstance(other, Value):
            return other
        number = float if self.dtype.kind == "f" else int
        return self._of(self.code.type(list(map(number, other)) if isinstance(other, range) else number(other)))

    def where(self, chosen: Any, other: Any) -> "Value":
        """``chosen`` where this is true. One of the two may be a number."""
        typed = chosen if isinstance(chosen, Value) else other
        return typed._of(self.builder.select(self.to(BOOL).code, typed.like(chosen).code, typed.like(other).code))

    def apply(self, intrinsic: str) -> "Value":
        """One of LLVM's functions of a float, such as ``"sqrt"``."""
        name = f"llvm.{intrinsic}.v{self.width}f{8 * self.dtype.itemsize}"
        return self._of(_call(self.builder, name, self.code.type, self.code))

    def to(self, dtype: np.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        is_signed = self.dtype.kind == "i"
        is_wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype.kind == "f":
            name = ("fpext" if is_wider else "fptrunc") if self.dtype.kind == "f" else ("uitofp", "sitofp")[is_signed]
        else:
            name = "fptosi" if self.dtype.kind == "f" else ("zext", "sext")[is_signed] if is_wider else "trunc"
        return Value(self.builder, getattr(self.builder, name)(self.code, _type(dtype, self.width)), dtype)

    def view(self, dtype: Any) -> "Value":
        """The same bits."""
        return Value(self.builder, self.builder.bitcast(self.code, _type(np.dtype(dtype), self.width)), np.dtype(dtype))

    def spread(self, width: int) -> "Value":
        """This number in every lane."""
        return joined([self]).shuffled([0] * width)

    def shuffled(self, lanes: Sequence[int]) -> "Value":
        order = ir.Constant(ir.VectorType(_LANE, len(lanes)), list(lanes))
        return self._of(self.builder.shuffle_vector(self.code, self.code, order))

    # As an address

    def _pointer(self, dtype: np.dtype, width: int | None) -> Any:
        return self.builder.inttoptr(self.code, _type(dtype, width).as_pointer())

    def load(self, dtype: np.dtype = WORD, width: int | None = None, mask: "Value | None" = None) -> "Value":
        """:param mask: For floats. The lanes where it is unset are not read, and are 0."""
        if dtype == BOOL:
            return self.load(np.dtype(np.uint8), width).to(BOOL)
        pointer = self._pointer(dtype, width)
        if mask is None:
            return Value(self.builder, self.builder.load(pointer, align=1), dtype)
        kind = _type(dtype, width)
        name = f"llvm.masked.load.v{width}f32.p0"
        return Value(self.builder, _call(self.builder, name, kind, pointer, _LANE(4), mask.code, kind(None)), dtype)

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        value = value.to(np.dtype(np.uint8)) if value.dtype == BOOL else value
        pointer = self._pointer(value.dtype, value.width)
        if mask is None:
            self.builder.store(value.code, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{value.width}f32.p0"
            _call(self.builder, name, ir.VoidType(), value.code, pointer, _LANE(4), mask.code)

    def call(self, *args: "Value") -> "Value":
        """Call the C function at this address, which takes words and returns one."""
        kind = ir.FunctionType(self.code.type, [each.code.type for each in args])
        function = self.builder.inttoptr(self.code, kind.as_pointer())
        return self._of(self.builder.call(function, [each.code for each in args]))


def _type(dtype: np.dtype, width: int | None) -> Any:
    if dtype.kind == "f":
        element = {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if width is None else ir.VectorType(element, width)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args)


def joined(numbers: Sequence[Value]) -> Value:
    first = numbers[0]
    code = _type(first.dtype, len(numbers))(None)
    for lane, each in enumerate(numbers):
        code = first.builder.insert_element(code, each.code, _LANE(lane))
    return Value(first.builder, code, first.dtype)


def repeat(going: Callable[..., Value], body: Callable[..., Sequence[Value]], *carried: Value) -> Sequence[Value]:
    """``while going(*carried): carried = body(*carried)``"""
    builder = carried[0].builder
    before = builder.block
    head, inside, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    current = [Value(builder, builder.phi(each.code.type), each.dtype) for each in carried]
    builder.cbranch(going(*current).code, inside, after)
    builder.position_at_end(inside)
    for phi, first, following in zip(current, carried, body(*current), strict=True):
        phi.code.add_incoming(first.code, before)
        phi.code.add_incoming(following.code, builder.block)
    builder.branch(head)
    builder.position_at_end(after)
    return current


def loop(start: Any, stop: Value, step: int, body: Callable[..., Any], *carried: Value) -> Sequence[Value]:
    """``for i in range(start, stop, step): carried = body(i, *carried)``"""

    def advance(index: Value, *carried: Value) -> list[Value]:
        following = body(index, *carried)
        return [index + step, *(following if carried else ())]

    return repeat(lambda index, *_: index < stop, advance, stop.like(start), *carried)[1:]


def words_at(address: Value) -> Iterator[Value]:
    return ((address + 8 * index).load() for index in itertools.count())


def compiled(write: Callable[[Value], Value | None]) -> int:
    """The address of a new C function from an address to a word, which is 0 unless ``write`` returns another."""
    word = _type(WORD, None)
    function = ir.Function(ir.Module(), ir.FunctionType(word, [word]), "main")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    result = write(Value(builder, function.args[0], WORD))
    builder.ret(word(0) if result is None else result.code)
    machine = _target().create_target_machine(*_host(), opt=2, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(function.module)), machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("main")


@functools.cache
def _target() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple())


@functools.cache
def _host() -> tuple[str, str]:
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


HAS_AVX512 = "+avx512f" in _host()[1]
