"""Our dataclasses as versioned, checksummed msgpack. Decoding is driven by the expected type, never by the data.

This module also loads inside users' programs, whose Python may differ from ours, so it can use no compiled library.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgpack

from autotune.db import migrations
from autotune.errors import FormatError, one_line

T = TypeVar("T")
_DAMAGE = ValueError, TypeError, LookupError, AttributeError, RecursionError, msgpack.UnpackException
UPGRADE = "a fleet's workers and clients must all run one release of autotune, so upgrade them together"


class Body(NamedTuple):
    """What `pack` wrapped, or a part of it."""

    data: bytes
    format: int  # the one that it is stored in
    todays_format: int  # of the type that it was stored as

    def part(self, start: int, end: int) -> Body:
        return self._replace(data=self.data[start:end])


def version_of(kind: type) -> int:
    """Each stored type declares its own, so that a change to one needs no migration of the others."""
    return typing.cast(Any, kind).FORMAT


def pack(value: object) -> bytes:
    """`[version, CRC-32, body]`. The checksum keeps a damaged record from passing as other legal opts."""
    body = msgpack.packb(value, default=fields)
    return msgpack.packb([version_of(type(value)), zlib.crc32(body), body])


def unpack(kind: type[T], data: bytes) -> T:
    return decode(kind, checked_body(kind, data))


def checked_body(kind: type, data: bytes) -> Body:
    """What `pack` wrapped, once its checksum and format have been tested."""
    try:
        version, checksum, body = msgpack.unpackb(data)
        if zlib.crc32(body) != checksum:
            raise ValueError("its checksum does not match")
    except _DAMAGE as error:
        raise _damaged(kind, error) from None
    if version not in range(1, 1 + (ours := version_of(kind))):
        raise FormatError(f"a stored {_name(kind)} has format {version!r}, and this autotune reads {ours}; {UPGRADE}")
    return Body(body, int(version), ours)


def decode(kind: type[T], body: Body) -> T:
    try:
        fields = migrations.upgraded(kind.__name__, msgpack.unpackb(body.data), body.format, body.todays_format)
        return _reader(typing.cast(Any, kind))(fields)
    except _DAMAGE as error:
        raise _damaged(kind, error) from None


def format_of(data: bytes) -> int:
    """The format that these bytes are in, or 0 if they are damaged."""
    try:
        version, checksum, body = msgpack.unpackb(data)
        return int(version) if zlib.crc32(body) == checksum else 0
    except _DAMAGE:
        return 0


def is_newer(kind: type, data: bytes) -> bool:
    """Whether a later release wrote these bytes."""
    return format_of(data) > version_of(kind)


def fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in _field_names(value.__class__)}


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def _name(kind: type) -> str:
    return re.sub("(?<=.)(?=[A-Z])", " ", kind.__name__).lower()


def _damaged(kind: type, error: Exception) -> FormatError:
    return FormatError(f"a stored {_name(kind)} is damaged: {one_line(error)}")


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"expected {kinds[0].__name__}, found {type(value).__name__}")
    return value


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return functools.partial(_first_that_fits, [_reader(arg) for arg in args])
    if origin is tuple and args[-1] is ...:
        item = _reader(args[0])
        return lambda value: tuple(map(item, _expect(value, list)))
    if origin is tuple:
        items = [_reader(arg) for arg in args]
        return lambda value: tuple(read(part) for read, part in zip(items, _expect(value, list), strict=True))
    if origin is dict:
        item = _reader(args[1])
        return lambda value: {key: item(part) for key, part in _expect(value, dict).items()}
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    if issubclass(kind, tuple):
        parts = _reader(types.GenericAlias(tuple, tuple(typing.get_type_hints(kind).values())))
        return lambda value: kind(*parts(value))
    if issubclass(kind, enum.Enum):
        return kind
    if kind is float:
        return lambda value: float(_expect(value, float, int))
    return lambda value: _expect(value, kind)


def _dataclass_reader(kind: Any) -> Callable[[Any], Any]:
    """Unknown fields are dropped and missing ones take their default, so a release can add one."""
    known: dict[str, tuple[Any, Callable[[Any], Any]]] = {}

    def read(value: Any) -> Any:
        if not known:  # no sooner, since a type may hold itself
            hints = typing.get_type_hints(kind)
            known.update({name: (hints[name], _reader(hints[name])) for name in _field_names(kind)})
        given = {}
        for name, part in _expect(value, dict).items():
            if field := known.get(name):
                given[name] = part if type(part) is field[0] else field[1](part)
        return kind(**given)

    if not getattr(kind, "REPEATS", False):
        return read
    read_once = functools.lru_cache(maxsize=256)(lambda packed: read(msgpack.unpackb(packed)))
    return lambda value: read_once(msgpack.packb(value))


def _first_that_fits(readers: list[Callable[[Any], Any]], value: Any) -> Any:
    for read in readers[:-1]:
        try:
            return read(value)
        except TypeError:
            continue
    return readers[-1](value)
