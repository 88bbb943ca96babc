import argparse
import io
import pickle
import random
import struct
import tracemalloc
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from cyclegan_export.errors import ModelError
from cyclegan_export.models.foreign.read import read_state_dicts


def save_legacy(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=False, **options)
    return buffer.getvalue()


@pytest.fixture
def read_bytes(tmp_path):
    def read(content):
        (tmp_path / "legacy.pth").write_bytes(content)
        return read_state_dicts(tmp_path / "legacy.pth")

    return read


def create_tensors():
    base = torch.arange(24.0).reshape(2, 3, 4)
    dtypes = "float16 bfloat16 float64 bool uint8 int8 int16 int32 int64 complex64"
    return OrderedDict(
        base=base,
        permuted=base.permute(2, 0, 1),
        sliced=base[1:, ::2, 1:3],
        broadcast=torch.tensor([1.0, 2.0]).expand(3, 2),
        scalar=torch.tensor(7),
        empty=torch.empty(0, 3),
        parameter=torch.nn.Parameter(base + 1),
        **{name: base.to(getattr(torch, name)) for name in dtypes.split()},
    )


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_tensors_round_trip_with_their_dtypes_and_strides(read_bytes, protocol):
    tensors = create_tensors()
    state_dicts = read_bytes(save_legacy({"nets": [(tensors,)]}, pickle_protocol=protocol))
    torch.testing.assert_close(state_dicts, {"nets.0.0": tensors}, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4])
def test_other_objects_are_ignored_and_never_constructed(read_bytes, tmp_path, protocol):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    extras = [
        np.float64(1.5),
        np.ones(2),
        Path("data"),
        argparse.Namespace(lr=0.1),
        {1},
        b"\xff",
        FileCreator(),
    ]
    content = {"G": {"weight": torch.ones(2)}, "extras": extras, (1, 2): torch.device("cpu")}
    state_dicts = read_bytes(save_legacy(content, pickle_protocol=protocol))
    torch.testing.assert_close(state_dicts, {"G": {"weight": torch.ones(2)}})
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("content", "name"),
    [(torch.nn.Conv2d(1, 1, 1), "Conv2d"), ({"weight": torch.eye(2).to_sparse()}, "_rebuild_sparse_tensor")],
)
def test_weights_that_need_code_are_rejected_by_name(read_bytes, content, name):
    with pytest.raises(ModelError, match=f"pickled code .*{name}"):
        read_bytes(save_legacy(content))


def test_shared_and_cyclic_containers_are_visited_once(read_bytes):
    content = [{"weight": torch.ones(1)}]
    content.append(content)
    for _ in range(50):
        content = [content, content]
    assert list(read_bytes(save_legacy(content))) == [".".join("0" * 51)]


def encode_python2(value):
    """Opcodes as Python 2 writes them: 8-bit strings and longs. A bytes value is already encoded."""
    match value:
        case bytes():
            return value
        case str():
            return pickle.SHORT_BINSTRING + bytes([len(value)]) + value.encode("latin-1")
        case int():
            return pickle.LONG1 + b"\x0b" + value.to_bytes(11, "little", signed=True)
        case tuple():
            return pickle.MARK + b"".join(map(encode_python2, value)) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(encode_python2, value)) + pickle.APPENDS
    return pickle.NONE


def encode_call(module, name, *args):
    return f"c{module}\n{name}\n".encode() + encode_python2(args) + pickle.REDUCE


def encode_tensor_arguments(offset=1, shape=(2, 2), strides=(1, 3), element_count=8, view=None):
    storage = encode_python2(("storage", b"ctorch\nFloatStorage\n", "17", "cuda:0", element_count, view))
    return storage + pickle.BINPERSID, offset, shape, strides


def encode_tensor(**fields):
    return encode_call("torch._utils", "_rebuild_tensor", *encode_tensor_arguments(**fields))


def encode_checkpoint(tensor, keys=("17",), stored_count=8):
    """A Python 2 file with one tensor, over a storage of the values 0 to 7."""
    root = encode_call("collections", "OrderedDict", [["weight", tensor], ["note", "caf\xe9"]])
    parts = 0x1950A86A20F9469CFC6C, 1001, pickle.EMPTY_DICT, root, list(keys)
    pickles = b"".join(b"\x80\2" + encode_python2(part) + pickle.STOP for part in parts)
    return pickles + struct.pack("<q8f", stored_count, *range(8))


EARLY_TENSORS = {
    "function": encode_tensor(),
    "class": encode_call("torch.cuda", "FloatTensor")
    + encode_python2(encode_tensor_arguments())
    + pickle.BUILD,
    "storage view": encode_tensor(offset=0, view=("18", 1, 5)),
    "parameter": encode_call("torch.nn.parameter", "Parameter")
    + encode_python2((encode_tensor(), None, None, 1, 0))
    + pickle.BUILD,
}


@pytest.mark.parametrize("tensor", EARLY_TENSORS.values(), ids=EARLY_TENSORS)
def test_python2_file_from_before_torch_0_4(read_bytes, tensor):
    assert read_bytes(encode_checkpoint(tensor))[""]["weight"].tolist() == [[1, 4], [2, 5]]


INVALID_FILES = {
    "offset past the end": encode_checkpoint(encode_tensor(offset=4)),
    "negative offset": encode_checkpoint(encode_tensor(offset=-1)),
    "stride past the end": encode_checkpoint(encode_tensor(strides=(1, 6))),
    "negative stride": encode_checkpoint(encode_tensor(strides=(-1, 3))),
    "stride overflow": encode_checkpoint(encode_tensor(strides=(2**63, 2**63))),
    "missing stride": encode_checkpoint(encode_tensor(strides=(1,))),
    "huge broadcast": encode_checkpoint(encode_tensor(shape=(2**20, 2**20), strides=(0, 0))),
    "huge empty tensor": encode_checkpoint(encode_tensor(shape=(0, 2**50, 2**50), strides=(1, 1, 1))),
    "huge storage": encode_checkpoint(encode_tensor(element_count=2**28), stored_count=2**28),
    "count mismatch": encode_checkpoint(encode_tensor(), stored_count=7),
    "view past the storage": encode_checkpoint(encode_tensor(view=("18", 2, 7))),
    "tensor past the view": encode_checkpoint(encode_tensor(view=("18", 0, 5))),
    "unlisted storage": encode_checkpoint(encode_tensor(), keys=()),
    "repeated storage": encode_checkpoint(encode_tensor(), keys=("17", "17")),
    "huge string": encode_checkpoint(pickle.BINBYTES8 + struct.pack("<q", 2**30)),
    "huge memo index": encode_checkpoint(pickle.NONE + pickle.LONG_BINPUT + b"\0\0\0\x08" + pickle.BUILD),
    "deep nesting": encode_checkpoint(encode_tensor() + pickle.TUPLE1 * 2000),
}


@pytest.mark.parametrize("content", INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_before_allocation(read_bytes, content):
    tracemalloc.start()
    try:
        with pytest.raises(ModelError, match="damaged"):
            read_bytes(content)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(4))
def test_mutated_file_is_rejected_or_gives_bounded_tensors(read_bytes, seed):
    generator = random.Random(seed)
    tensors = dict(list(create_tensors().items())[:7])
    originals = [save_legacy(tensors, pickle_protocol=protocol) for protocol in (2, 4)]
    originals += map(encode_checkpoint, EARLY_TENSORS.values())
    rejected_count = 0
    for _ in range(500):
        content = bytearray(generator.choice(originals))
        for _ in range(generator.randint(1, 3)):
            index, source = generator.randrange(len(content)), generator.randrange(len(content))
            replacement = generator.choice([generator.randbytes(1), b"\xff" * 4, b"", content[source:][:8]])
            content[index : index + generator.choice([0, len(replacement), 1])] = replacement
        try:
            state_dicts = read_bytes(content)
        except ModelError:
            rejected_count += 1
            continue
        copies = [tensor.clone() for weights in state_dicts.values() for tensor in weights.values()]
        assert sum(copy.nbytes for copy in copies) <= 16 * len(content)
    assert 0 < rejected_count < 500
