"""Read the `torch.save` format of torch before 1.6, which `torch.load` only reads by executing its pickles.

The file is five pickles (magic number, protocol version, system information, the object, the storage keys),
then each storage as a little-endian 8-byte element count and its elements.
"""

import math
import re
from io import BytesIO
from typing import Any

import torch
from torch import Tensor

from cyclegan_export.models.foreign.pickle_records import (
    Call,
    GlobalName,
    PersistentId,
    PickleParser,
    get_elements,
    require_type,
)

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
PROTOCOL_VERSION = 1001
MAX_NESTING_DEPTH = 64
MAX_TENSOR_RANK = 16
# Tied and broadcast tensors share storage, but conversion copies each. This limits the total of the copies.
MAX_EXPANSION_FACTOR = 16

STORAGE_DTYPES = {
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
STORAGE_CLASS = re.compile(r"torch\.(?:cuda\.|storage\.)?(\w+)Storage")
# These get (storage, offset, shape, strides): the functions as arguments, the early classes as their state.
TENSOR_CONSTRUCTOR = re.compile(r"torch\.(?:_utils\._rebuild_tensor(?:_v2)?|(?:cuda\.)?[A-Za-z]+Tensor)")
TENSOR_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
    "torch.autograd.variable.Variable",
)
MAPPINGS = ("dict", "collections.OrderedDict", "collections.defaultdict")


class PickledCodeError(Exception):
    """The weights cannot be read without running code. `name` is the class or function, if it is known."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name


def load_legacy_checkpoint(content: bytes) -> object:
    """Return the file's tensors inside nested dicts. Lists become dicts by index; other values become None.

    Raises ValueError if `content` is truncated or inconsistent, and PickledCodeError.
    """
    stream = BytesIO(content)
    parser = PickleParser(stream)
    if parser.parse_next() != MAGIC_NUMBER:
        raise PickledCodeError
    if parser.parse_next() != PROTOCOL_VERSION:
        raise ValueError(f"the protocol version is not {PROTOCOL_VERSION}")
    parser.parse_next()  # The writer's byte order and type sizes, neither of which affects the storages.
    root = parser.parse_next()
    keys = [require_type(key, str) for key in get_elements(parser.parse_next())]
    other_names = [name for name in parser.global_names if name not in MAPPINGS]
    if other_names and not parser.persistent_ids:
        raise PickledCodeError(other_names[0])
    storages = _read_storages(parser.persistent_ids, keys, memoryview(content)[stream.tell() :])
    return _TensorBuilder(storages, MAX_EXPANSION_FACTOR * len(content)).build_value(root)


def _read_storages(
    references: list[PersistentId], keys: list[str], data: memoryview
) -> dict[PersistentId, Tensor]:
    """Return the one-dimensional tensor that each of `references` denotes."""
    declarations: dict[str, tuple[torch.dtype, int]] = {}
    views = {}
    for reference in references:
        match reference.value:
            case ("module", GlobalName(name), *_):
                raise PickledCodeError(name)
            case ("storage", GlobalName(name), str(key), _, int(element_count), view):
                storage_class = STORAGE_CLASS.fullmatch(name)
                if not storage_class or storage_class[1] not in STORAGE_DTYPES:
                    raise PickledCodeError(name)
                declaration = STORAGE_DTYPES[storage_class[1]], _require_index(element_count)
                if declarations.setdefault(key, declaration) != declaration:
                    raise ValueError("a storage is declared with two types or sizes")
                # Before torch 0.4.1, a storage could be a slice of another one.
                _, offset, length = (key, 0, element_count) if view is None else require_type(view, tuple)
                if _require_index(offset) + _require_index(length) > element_count:
                    raise ValueError(f"a view ends at {offset + length} in a storage of {element_count}")
                views[reference] = key, slice(offset, offset + length)
            case _:
                raise ValueError("a persistent id is not a storage")
    if sorted(keys) != sorted(declarations):
        raise ValueError("the list of storage keys does not match the storages in use")

    storages = {}
    for key in keys:
        dtype, element_count = declarations[key]
        end = 8 + element_count * dtype.itemsize
        if end > len(data) or int.from_bytes(data[:8], "little") != element_count:
            raise ValueError(f"the data of a storage of {element_count} elements is incomplete")
        storages[key] = (
            torch.frombuffer(bytearray(data[8:end]), dtype=dtype)
            if element_count
            else torch.empty(0, dtype=dtype)
        )
        data = data[end:]
    return {reference: storages[key][span] for reference, (key, span) in views.items()}


class _TensorBuilder:
    def __init__(self, storages: dict[PersistentId, Tensor], max_bytes: int) -> None:
        self._storages = storages
        self._remaining_bytes = max_bytes
        self._containers: dict[int, dict[str, object]] = {}

    def build_value(self, record: object, depth: int = 0) -> object:
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"objects are nested more than {MAX_NESTING_DEPTH} levels deep")
        if isinstance(record, Call):
            arguments = record.args or (record.state if isinstance(record.state, tuple) else ())
            if TENSOR_CONSTRUCTOR.fullmatch(record.name):
                return self._build_tensor(arguments)
            if record.name in TENSOR_WRAPPERS and arguments:
                return self.build_value(arguments[0], depth + 1)
            if record.name.startswith("torch.") and "._rebuild" in record.name:
                raise PickledCodeError(
                    record.name
                )  # Ignoring a sparse or quantized tensor would drop weights.
            if record.name not in (*MAPPINGS, "list"):
                return None
        elif not isinstance(record, tuple):
            return None
        # A container can be shared, or contain itself.
        if id(record) not in self._containers:
            container = self._containers[id(record)] = {}
            for index, (key, value) in enumerate(self._get_items(record)):
                name = str(key if isinstance(key, str | int) else index)
                container[name] = self.build_value(value, depth + 1)
        return self._containers[id(record)]

    def _get_items(self, container: Call | tuple[Any, ...]) -> list[Any]:
        if isinstance(container, tuple):
            return list(enumerate(container))
        if container.name == "collections.OrderedDict" and container.args:
            # Python 2 passes the items to the constructor.
            return [get_elements(pair) for pair in get_elements(container.args[0])]
        return container.items

    def _build_tensor(self, arguments: tuple[Any, ...]) -> Tensor:
        reference, offset, shape, strides = arguments[:4]
        storage = self._storages[require_type(reference, PersistentId)]
        shape, strides = require_type(shape, tuple), require_type(strides, tuple)
        if not len(shape) == len(strides) <= MAX_TENSOR_RANK:
            raise ValueError(f"a tensor has {len(shape)} dimensions and {len(strides)} strides")
        offset = _require_index(offset)
        shape, strides = [*map(_require_index, shape)], [*map(_require_index, strides)]
        self._remaining_bytes -= math.prod(max(size, 1) for size in shape) * storage.element_size()
        if self._remaining_bytes < 0:
            raise ValueError(f"the tensors are over {MAX_EXPANSION_FACTOR} times the size of the file")
        if 0 in shape:
            return storage.new_empty(shape)
        last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last_index >= len(storage):
            raise ValueError(f"a tensor reaches index {last_index} of a storage of {len(storage)} elements")
        return storage.as_strided(shape, strides, int(storage.storage_offset()) + offset)


def _require_index(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**56:
        raise ValueError("a size, offset or stride is not a valid non-negative integer")
    return value
