"""Parse a pickle into plain containers and inert records. Nothing that it names is imported or called.

`pickle.Unpickler` is not used: even with `find_class` overridden, it sizes its memo by an index from the
stream and hashes arbitrarily nested keys, so a few corrupt bytes can exhaust the memory or the C stack.
"""

import pickletools
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class GlobalName:
    """A reference to a class or a function."""

    name: str


@dataclass(eq=False)
class Call:
    """An object that unpickling would create by calling `name`, which is empty for a computed callable."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[tuple[Any, Any]] = field(default_factory=list)
    """Key-value pairs to assign to the object. List and set elements have the key None."""


@dataclass(eq=False)
class PersistentId:
    """A reference to data outside the pickle."""

    value: Any


class PickleParser:
    """Parses consecutive pickles. Every dict, list and set becomes a Call, so no key is ever hashed."""

    def __init__(self, stream: BytesIO) -> None:
        self._stream = stream
        self.global_names: list[str] = []
        self.persistent_ids: list[PersistentId] = []

    def parse_next(self) -> Any:
        """Return the next pickle's root. Raises ValueError if the pickle is truncated or malformed."""
        # MARK starts a new stack, and the opcode that consumes the mark pops that stack as its operands.
        stacks: list[list[Any]] = [[]]
        memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(self._stream):
                operands = stacks.pop() if pickletools.markobject in opcode.stack_before else []
                if opcode.name == "MARK":
                    stacks.append([])
                else:
                    self._apply_opcode(opcode, argument, operands, stacks[-1], memo)
            return stacks[-1].pop()
        except LookupError as error:
            raise ValueError("a pickle opcode lacks its operand") from error

    def _apply_opcode(
        self,
        opcode: pickletools.OpcodeInfo,
        argument: Any,
        operands: list[Any],
        stack: list[Any],
        memo: dict[int, Any],
    ) -> None:
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "POP_MARK":
                pass
            case "POP":
                stack.pop()
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE":
                stack.append(tuple(operands))
            case _ if name in TUPLE_LENGTHS:
                stack.append(tuple(_pop_operands(stack, TUPLE_LENGTHS[name])))
            case _ if name in CONSTANTS:
                stack.append(CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(Call(name.removeprefix("EMPTY_").lower(), items=[(None, x) for x in operands]))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                elements = _pop_operands(stack, 1) if name == "APPEND" else operands
                require_type(stack[-1], Call).items += [(None, element) for element in elements]
            case "SETITEM" | "SETITEMS":
                pairs = _pop_operands(stack, 2) if name == "SETITEM" else operands
                require_type(stack[-1], Call).items += zip(pairs[::2], pairs[1::2], strict=True)
            case "GLOBAL" | "STACK_GLOBAL":
                parts = argument.split(" ") if name == "GLOBAL" else _pop_operands(stack, 2)
                self.global_names.append(".".join(require_type(part, str)[:200] for part in parts))
                stack.append(GlobalName(self.global_names[-1]))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = _pop_operands(stack, len(opcode.stack_before))
                function_name = function.name if isinstance(function, GlobalName) else ""
                stack.append(Call(function_name, require_type(args, tuple)))
            case "OBJ":  # An instance of a Python 2 old-style class.
                stack.append(Call(require_type(operands[0], GlobalName).name, tuple(operands[1:])))
            case "BUILD":
                state = stack.pop()
                require_type(stack[-1], Call).state = state
            case "BINPERSID":
                self.persistent_ids.append(PersistentId(stack.pop()))
                stack.append(self.persistent_ids[-1])
            case _ if argument is not None and opcode.stack_after not in ([], [pickletools.anyobject]):
                stack.append(argument)  # A number, string or bytes literal.
            case _:
                raise ValueError(f"the pickle opcode {name} is unsupported")


def require_type[T](value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise ValueError(f"the pickle has {type(value).__name__} where {expected_type.__name__} is expected")
    return value


def get_elements(sequence: object) -> list[Any]:
    """The elements of a parsed tuple or list."""
    if isinstance(sequence, tuple):
        return list(sequence)
    return [element for _, element in require_type(sequence, Call).items]


def _pop_operands(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]
