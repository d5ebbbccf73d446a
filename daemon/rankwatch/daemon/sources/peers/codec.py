"""Encodes the model's dataclasses for another host, as JSON that is derived from their fields' type hints.

A new field crosses without a line here. It may hold None, bools, numbers, text, enums, dataclasses,
named tuples, and tuples, lists, sets and dicts of those. Each value that a peer sends must fit its hint.

A float is a time on the host's clock, and is moved to the lead's, if it is part of an `Interval` or its
field's name has one of `TIME_WORDS`. Text is cut to a name's length, or a message's in a field called `text`.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import types
import typing
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rankwatch.common.limits import MAX_NAME_CHARS, MAX_TEXT_CHARS, MAX_WORLD_SIZE
from rankwatch.common.text import printable
from rankwatch.daemon.sources.validation import Malformed, within
from rankwatch.diagnosis.model.activity import Interval

TIME_WORDS = frozenset({"at", "since", "until", "before"})
# Of a longer collection the last are sent. One of integers may have an item for each rank.
MAX_ITEMS = 1_024

_Model = TypeVar("_Model")
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Form(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any, float], Any]  # also gets what turns the host's clock into the lead's


class Codec(Generic[_Model]):
    """For the fields of `kind`, less those `without`, or `only` some. Those at their default are not sent."""

    def __init__(self, kind: type[_Model], without: Collection[str] = (), only: Collection[str] = ()) -> None:
        self._kind, hints = kind, typing.get_type_hints(kind)
        self._defaults = {
            name: default
            for name, default in _defaults(kind).items()
            if name not in without and (name in only or not only)
        }
        self._forms = {name: _form(hints[name], name) for name in self._defaults}
        self._decoders = {name: form.decode for name, form in self._forms.items()}
        # A list that does not begin empty has a place for each of something, and is indexed unchecked.
        self._lengths = {name: len(v) for name, v in self._defaults.items() if isinstance(v, list) and v}

    def encode(self, source: _Model) -> bytes:
        return _to_json(self.to_plain(source)).encode()

    def decode(self, data: bytes, offset: float = 0.0, **others: Any) -> _Model:
        """`others` are fields that are not sent. Raises Refusal."""
        try:
            return self.from_plain(json.loads(data.decode()), offset, **others)
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            raise Malformed(f"a {self._kind.__name__} is malformed") from None

    def update(self, target: _Model, data: bytes, offset: float, **others: Any) -> None:
        decoded = self.decode(data, offset, **others)
        for name in self._forms:
            setattr(target, name, getattr(decoded, name))

    def to_plain(self, source: _Model) -> dict[str, Any]:
        return {
            name: self._forms[name].encode(value)
            for name, default in self._defaults.items()
            if (value := getattr(source, name)) != default
        }

    def from_plain(self, told: Any, offset: float, **others: Any) -> _Model:
        decoders = self._decoders
        fields = {name: decoders[name](value, offset) for name, value in _of_type(dict, told).items()}
        for name, length in self._lengths.items():
            if name in fields and len(fields[name]) != length:
                raise ValueError
        return self._kind(**fields, **others)


def _defaults(kind: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(kind):
        return {name: kind._field_defaults.get(name, dataclasses.MISSING) for name in kind._fields}
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(kind)
        if field.init
    }


def _form(hint: Any, name: str) -> _Form:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = (_form(part, name) for part in parts if part is not type(None))
        return _Form(
            lambda value: None if value is None else present.encode(value),
            lambda told, offset: None if told is None else present.decode(told, offset),
        )
    if origin is dict:
        pairs = _collection(list, _row([_form(part, name) for part in parts]), MAX_ITEMS)
        return _Form(lambda value: pairs.encode(value.items()), lambda *told: dict(pairs.decode(*told)))
    if origin is tuple and parts[-1] is not ...:
        return _row([_form(part, "at" if hint == Interval else name) for part in parts])
    if origin in (tuple, list, deque, set, frozenset, Sequence):
        most = MAX_WORLD_SIZE if parts[0] is int else MAX_ITEMS
        return _collection(tuple if origin is Sequence else origin, _form(parts[0], name), most)
    if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"):
        codec: Codec[Any] = Codec(typing.cast(type, hint))
        return _Form(codec.to_plain, codec.from_plain)
    if isinstance(hint, enum.EnumMeta):
        return _Form(lambda member: member.name, lambda told, _: hint[told])
    return _scalar(hint, name)


def _scalar(hint: Any, name: str) -> _Form:
    if hint is str:
        most = MAX_TEXT_CHARS if name == "text" else MAX_NAME_CHARS
        return _Form(str, lambda told, _: printable(_of_type(str, told), most))
    if hint is float:
        is_time = not TIME_WORDS.isdisjoint(name.split("_"))
        return _Form(float, _time if is_time else lambda told, _: _time(told, 0.0))
    if hint is bool:
        return _Form(bool, lambda told, _: _of_type(bool, told))
    if hint is int:
        return _Form(int, _integer)
    raise TypeError(f"the field {name} cannot be sent to a lead, since it holds {hint}")


def _row(forms: list[_Form]) -> _Form:
    return _Form(
        lambda values: [form.encode(value) for form, value in zip(forms, values, strict=True)],
        lambda told, offset: tuple(form.decode(each, offset) for form, each in zip(forms, told, strict=True)),
    )


def _collection(kind: Callable[[Any], Any], item: _Form, most: int) -> _Form:
    def decode(told: Any, offset: float) -> Any:
        within(len(_of_type(list, told)), most, "items in a field")
        return kind([item.decode(each, offset) for each in told])

    return _Form(lambda values: list(map(item.encode, values))[-most:], decode)


def _of_type(kind: type, told: Any) -> Any:
    if type(told) is not kind:
        raise TypeError
    return told


def _integer(told: Any, _: float) -> int:
    if type(told) is not int or told.bit_length() > 64:
        raise TypeError
    return told


def _time(told: Any, offset: float) -> float:
    if type(told) is not float or told != told:
        raise TypeError
    return told + offset
