"""A restricted unpickler, which returns descriptions of objects. It imports and calls nothing that a pickle names.

Checkpoints often contain optimisers, replay buffers and user classes, and `torch.load(weights_only=True)` rejects the
whole file for any of them.
"""

import pickletools
from typing import IO, Any

import numpy as np

PERSISTENT_ID = "persistent id"
_DTYPES = ("u1", "u2", "u4", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_OPCODES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


class PickledObject(dict[Any, Any]):
    """A class, a function or the result of calling one. Its dict items are those that the pickle set on it."""

    def __init__(self, name: str, arguments: Any = ()) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None

    def __repr__(self) -> str:
        return self.name


class OpaqueKey:
    """Replaces a key that is neither a string nor a small integer: hashing a nested key can take exponential time."""

    def __init__(self, key: object) -> None:
        self.value = key
        self.kind = key.name if isinstance(key, PickledObject) else type(key).__name__


def read_pickle(file: IO[bytes], objects: list[PickledObject] | None = None) -> Any:
    """Read one pickle, and append its calls and persistent ids to `objects`. Raises ValueError if it is damaged."""
    try:
        return _interpret(file, [] if objects is None else objects)
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("not a whole pickle") from error


def is_pickled_module(value: Any) -> bool:
    return isinstance(value, PickledObject) and isinstance(value.state, dict) and "_modules" in value.state


def to_array(array: Any) -> np.ndarray | None:
    """Return the values of a pickled numeric NumPy array, or None for any other object."""
    if not isinstance(array, PickledObject) or not array.name.endswith(("._frombuffer", "._reconstruct")):
        return None
    if array.state:
        _, shape, dtype, is_fortran, content = array.state
        order, axes = "F" if is_fortran else "C", []
    else:
        content, dtype, shape, order, *axes = array.arguments
    if dtype.arguments[0] not in _DTYPES:
        return None
    values = np.frombuffer(_to_bytes(content), dtype.arguments[0]).reshape(shape, order="F" if order == "F" else "C")
    return values.transpose(*axes) if axes else values


def to_number(value: Any) -> int | float | None:
    """Return the value of a Python number or a pickled NumPy scalar, or None for any other object."""
    if not isinstance(value, PickledObject):
        return value if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64) else None
    if not value.name.endswith("multiarray.scalar") or value.arguments[0].arguments[0] not in (*_DTYPES, "b1"):
        return None
    dtype, content = value.arguments
    return np.frombuffer(_to_bytes(content), dtype.arguments[0]).item()


def _to_bytes(content: Any) -> Any:
    """Protocol 2 stores bytes as a call that encodes a string."""
    return content.arguments[0].encode("latin1") if isinstance(content, PickledObject) else content


def _interpret(file: IO[bytes], objects: list[PickledObject]) -> Any:
    stack: list[Any] = []
    metastack: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(file):
        code = opcode.name
        if code in _LITERAL_OPCODES:
            stack.append(argument)
        elif code in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif code == "MARK":
            metastack.append(stack)
            stack = []
        elif code in ("TUPLE", "FROZENSET", "SETITEMS", "APPENDS", "ADDITEMS", "POP_MARK"):
            marked, stack = stack, metastack.pop()
            if code == "SETITEMS":
                _set_items(stack[-1], marked)
            elif code in ("APPENDS", "ADDITEMS"):
                _append(stack[-1], marked)
            elif code != "POP_MARK":
                stack.append(tuple(marked))
        elif code == "BINPERSID" and stack[-1][0] == "module":
            # torch's legacy format stores a module's class as a persistent id, with its source.
            stack[-1] = stack[-1][1]
        elif code == "BINPERSID":
            stack[-1] = PickledObject(PERSISTENT_ID, stack[-1])
            objects.append(stack[-1])
        elif code in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            count = 3 if code == "NEWOBJ_EX" else 2
            stack[-count:] = [PickledObject(stack[-count].name, stack[1 - count])]
            objects.append(stack[-1])
        else:
            _apply(code, argument, stack)
    return stack.pop()


def _apply(code: str, argument: Any, stack: list[Any]) -> None:
    def pop_items(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    if code in ("TUPLE1", "TUPLE2", "TUPLE3"):
        stack.append(tuple(pop_items(int(code[-1]))))
    elif code in _CONSTANTS:
        stack.append(_CONSTANTS[code])
    elif code in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET"):
        stack.append({} if code == "EMPTY_DICT" else [])
    elif code in ("GLOBAL", "STACK_GLOBAL"):
        stack.append(
            PickledObject(".".join(part[:200] for part in (argument.split(" ") if argument else pop_items(2))))
        )
    elif code == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif code == "SETITEM":
        pair = pop_items(2)
        _set_items(stack[-1], pair)
    elif code == "APPEND":
        item = pop_items(1)
        _append(stack[-1], item)
    elif code == "POP":
        stack.pop()
    elif code not in ("PROTO", "FRAME", "STOP"):
        raise ValueError(f"{code} is in no pickle of protocol 2 or later")


def _set_items(target: dict[Any, Any], flat: list[Any]) -> None:
    if not isinstance(target, dict):
        raise ValueError("SETITEMS on an object that is not a dict")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        is_plain = isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 32)
        target[key if is_plain else OpaqueKey(key)] = value


def _append(target: Any, items: list[Any]) -> None:
    # The items of a deque or a list subclass are not needed.
    if not isinstance(target, PickledObject):
        target.extend(items)
