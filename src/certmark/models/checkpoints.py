"""Reading what `torch.save` wrote, with no unpickler: nothing that a file names is ever imported
or called. Plain values and tensors are built, and every other object is left `Opaque`."""

import io
import pickletools
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from certmark.errors import InputError

SAVE_A_STATE_DICT = (
    "a whole saved model is never opened, since that could run code: "
    "use torch.save(model.state_dict(), FILE), or export the model to ONNX"
)

# A file can refer to one thing many times, so without these a small one could fill the memory.
_LONGEST_NAME = 500
_VALUES_PER_BYTE = 32  # a float32 layer may be tied 128 times, or be 99.8% sparse
_FREE_VALUES = 2**20

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_UNQUANTISED = {torch.qint8: torch.int8, torch.qint32: torch.int32} | dict.fromkeys(
    [torch.quint8, torch.quint4x2, torch.quint2x4], torch.uint8
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}


class Opaque(dict[Any, Any]):
    """Stands for a class, a function, or what either would make. It keeps only a dict's items."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, name: str = "object") -> None:
        self.name = name


def read_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return _Reader(path).legacy()
        return _Reader(path).zipped(zipfile.ZipFile(file))


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.allowance = _VALUES_PER_BYTE * path.stat().st_size + _FREE_VALUES

    def spend(self, values: int) -> None:
        self.allowance -= values
        if self.allowance < 0:
            raise InputError(
                f"{self.path} unpacks to far more than its size; save the state dict alone, "
                "with dense tensors"
            )

    def zipped(self, archive: zipfile.ZipFile) -> Any:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if members.keys() & {"constants.pkl", "archive_format"}:
            raise InputError(f"{self.path} is TorchScript or a .pt2 program; {SAVE_A_STATE_DICT}")
        storages: dict[str, torch.Tensor] = {}

        def record(name: str, cost: int = 1) -> bytes:
            member = members[name]
            self.spend(cost * member.file_size)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("PyTorch does not compress in this way")
            if getattr(member, "CRC", None) == 0:  # PyTorch can be told to leave it out
                del member.CRC
            with archive.open(member) as file:
                return file.read(member.file_size)

        def storage(key: str, dtype: torch.dtype) -> torch.Tensor:
            if key not in storages:
                storages[key] = _storage(record(f"data/{key}"), dtype, order)
            return storages[key]

        order = record("byteorder").decode() if "byteorder" in members else "little"
        return self.parse(io.BytesIO(record("data.pkl", _VALUES_PER_BYTE // 2)), storage)

    def legacy(self) -> Any:
        """Before PyTorch 1.6: three pickles of header, the content, and only then its storages."""
        file, dtypes, storages = io.BytesIO(self.path.read_bytes()), dict[str, torch.dtype](), {}
        if self.parse(file, dtypes.__setitem__) != torch.serialization.MAGIC_NUMBER:
            raise InputError(f"{self.path} is not from torch.save; {SAVE_A_STATE_DICT}")
        for _ in range(3):
            start = file.tell()
            self.parse(file, dtypes.__setitem__)
        for key in self.parse(file, dtypes.__setitem__):
            if not isinstance(key, str):
                raise ValueError("a storage has no name")
            size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
            if len(content := file.read(size)) < size:
                raise ValueError("a storage is cut short")
            storages[key] = _storage(content, dtypes[key], "little")
        file.seek(start)
        return self.parse(file, lambda key, _: storages[key])

    def parse(self, file: io.BytesIO, storage: Callable[[str, torch.dtype], Any]) -> Any:
        """One pickle, of any protocol. `pickletools` documents the opcodes."""
        stack: list[Any] = []
        marks: list[list[Any]] = []
        memo: dict[Any, Any] = {}
        value: Any
        for opcode, argument, _ in pickletools.genops(file):
            taken, marked = opcode.stack_before, []
            if pickletools.markobject in taken:
                taken = taken[: taken.index(pickletools.markobject)]
                marked, stack = stack, marks.pop()
            operands = [stack.pop() for _ in taken][::-1] + marked
            match opcode.name, operands:
                case "MARK", _:
                    marks.append(stack)
                    stack = []
                    continue
                case "PUT" | "BINPUT" | "LONG_BINPUT", _:
                    memo[_key(argument)] = stack[-1]
                    continue
                case "PROTO" | "FRAME" | "POP" | "POP_MARK", _:
                    continue
                case "STOP", [value]:
                    break
                case "MEMOIZE", [value]:
                    memo[len(memo)] = value
                case "GET" | "BINGET" | "LONG_BINGET", _:
                    value = memo[argument]
                case "BINPERSID", [reference]:
                    value = _referred_to(reference, storage)
                case _:
                    value = _step(opcode, argument, operands)
            if isinstance(value, torch.Tensor) and opcode.name != "MEMOIZE":
                self.spend(value.numel() + sum(value.shape) + value.ndim)
            stack.append(value)
        return value


def _step(opcode: pickletools.OpcodeInfo, argument: Any, operands: list[Any]) -> Any:
    match opcode.name, operands:
        case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return tuple(operands)
        case "EMPTY_LIST" | "LIST", _:
            return operands
        case "EMPTY_DICT" | "DICT", _:
            return _updated({}, zip(operands[::2], operands[1::2], strict=True))
        case "SETITEM" | "SETITEMS", [dict(target), *items]:
            return _updated(target, zip(items[::2], items[1::2], strict=True))
        case "APPEND" | "APPENDS", [list(target), *items]:
            target += items
            return target
        case "BUILD", [Opaque() | OrderedDict() as target, {"_metadata": metadata}]:
            vars(target)["_metadata"] = metadata
            return target
        case "APPEND" | "APPENDS" | "ADDITEMS" | "BUILD", [Opaque() as target, *_]:
            return target
        case "BUILD", [OrderedDict() as target, _]:
            return target
        case "GLOBAL", _:
            return _named(*argument.split(" ", 1))
        case "STACK_GLOBAL", [str(module), str(name)]:
            return _named(module, name)
        case "REDUCE", [Opaque(name=name), tuple(arguments)]:
            return _made(name, arguments)
        case name, [] if name in _CONSTANTS:
            return _CONSTANTS[name]
        case name, [] if opcode.arg and name not in ("INST", "PERSID", "EXT1", "EXT2", "EXT4"):
            return argument  # a number or a string
    return Opaque()


def _key(key: Any) -> Any:
    """Hashing nested tuples, or large numbers chosen to collide, could take for ever."""
    if isinstance(key, str):
        return key[:_LONGEST_NAME]
    return key if isinstance(key, int) and key.bit_length() <= 32 else Opaque()


def _updated(target: dict[Any, Any], items: Iterable[Any]) -> dict[Any, Any]:
    target.update((_key(key), value) for key, value in items)
    return target


def _named(module: str, name: str) -> Opaque | torch.dtype:
    whole = f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}"
    return _DTYPES.get(whole, Opaque(whole))


def _storage(content: bytes, dtype: torch.dtype, order: str) -> torch.Tensor:
    if not content:
        return torch.empty(0, dtype=dtype)
    values = torch.frombuffer(bytearray(content), dtype=dtype)
    if order != sys.byteorder:
        values.untyped_storage().byteswap(dtype)
    return values


def _referred_to(reference: Any, storage: Callable[[str, torch.dtype], Any]) -> Any:
    """A storage's values, and where in them it starts."""
    match reference:
        case "storage", Opaque(name=name), str(key), *_:
            kind = name.rpartition(".")[2].replace("Untyped", "Byte")
            dtype = torch.serialization.StorageType(kind).dtype
            values = storage(key, _UNQUANTISED.get(dtype, dtype))
            match reference:
                case *_, (_, int(offset), _):  # before PyTorch 1.0, part of another storage
                    return values, offset
            return values, 0
    return Opaque()


def _made(name: str, arguments: tuple[Any, ...]) -> Any:
    """What PyTorch would make of these arguments, for the few functions that make tensors."""
    match name.removeprefix("torch._utils._rebuild_"), arguments:
        case "collections.OrderedDict", ():
            return OrderedDict()
        case "collections.OrderedDict", (list(pairs),):  # from Python 2
            made = _updated(OrderedDict(), pairs)
            pairs.clear()
            return made
        case "torch.Size", (tuple(size),):
            return size
        case "tensor" | "tensor_v2", ((torch.Tensor(), _), _, _, _, *_) if len(arguments) <= 6:
            return _strided(*arguments[:4])
        case "tensor_v3", ((torch.Tensor() as raw, _), offset, size, stride, _, _, dtype):
            if isinstance(dtype, torch.dtype) and dtype not in _UNQUANTISED:
                return _strided((raw.view(dtype), 0), offset, size, stride)
        case "parameter" | "parameter_with_state" | "torch.nn.parameter.Parameter", (data, *_):
            return data
        case "device_tensor_from_cpu_tensor", (data, *_):
            return data
        case "torch._tensor._rebuild_from_type_v2", (
            Opaque(name="torch._utils._rebuild_tensor_v2" as inner),
            Opaque(name="torch.Tensor"),
            tuple(parts),
            _,
        ):
            return _made(inner, parts)
        case "sparse_tensor", (_, (torch.Tensor() as places, values, tuple(size), *_)):
            return torch.sparse_coo_tensor(places, values, size, check_invariants=True)
        case "qtensor", ((torch.Tensor() as stored, _), _, _, _, scheme, _, _):
            whole = _strided(*arguments[:4])
            match scheme if whole.nbytes <= stored.nbytes else None:
                case _, float(scale), int(zero):
                    return torch._make_per_tensor_quantized_tensor(whole, scale, zero)
                case _, torch.Tensor() as scales, torch.Tensor() as zeros, int(axis):
                    if axis >= 0 and scales.shape == zeros.shape == (whole.shape[axis],):
                        return torch._make_per_channel_quantized_tensor(whole, scales, zeros, axis)
    return Opaque(name)


def _strided(
    storage: tuple[torch.Tensor, int], offset: Any, size: Any, stride: Any
) -> torch.Tensor:
    values, start = storage
    return values.as_strided(size, stride, int.__add__(start, offset))  # it checks the bounds
