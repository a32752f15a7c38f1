import contextlib
import functools
import zlib

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import settings
from autotune.db import wire
from autotune.errors import FormatError, UsageError
from autotune.model.candidate import Opt
from autotune.model.record import Pair, Record, Verdict
from autotune.model.trial import Outcome, Trial
from tests.support import HARDWARE, record_of

RECORD = record_of(
    "k", HARDWARE, Verdict.TUNED, (Opt("TC", 0, (-1, 2, 1)), Opt("UPCAST", 1, 4), Opt("NOLOCALS")), 2.0, 1.0
)
NESTED = functools.reduce(
    lambda part, _: {"opts": [], "recipe": {"kind": "split", "parts": [part]}}, "ab", {"opts": []}
)


def repacked(version=Record.FORMAT, **changes):
    body = msgpack.packb(msgpack.unpackb(msgpack.unpackb(wire.pack(RECORD))[2]) | changes)
    return msgpack.packb([version, zlib.crc32(body), body])


@given(st.integers(0, len(wire.pack(RECORD)) - 1), st.integers(0, 255))
def test_a_damaged_record_never_reads_as_another(position, byte):
    data = bytearray(wire.pack(RECORD))
    data[position] = byte
    with contextlib.suppress(FormatError):
        assert wire.unpack(Record, bytes(data)) == RECORD


def test_a_field_from_a_later_release_is_ignored():
    assert wire.unpack(Record, repacked(added_later=1)) == RECORD


@pytest.mark.parametrize(
    "changes",
    [
        *({"candidates": [[{"opts": opts}, 1.0, "", ""]]} for opts in ("UPCAST", [["UPCAST", 1]])),
        {"candidates": [[NESTED, 1.0, "", ""]]},
        {"candidates": []},
        {"default_s": "1"},
        {"verdict": "x"},
        {"version": 1},
    ],
)
def test_a_field_of_the_wrong_type_is_refused(changes):
    with pytest.raises(FormatError, match="damaged"):
        wire.unpack(Record, repacked(**changes))


def test_a_later_format_is_named_and_never_overwritten(store):
    with pytest.raises(FormatError, match=r"format 3.* upgrade"):
        wire.unpack(Record, repacked(version=3))
    store.redis.hset("autotune:1:records:k", HARDWARE.key, repacked(version=3))
    [(_, seen)] = store.records([Pair("k", HARDWARE.key)])
    assert not store.replace_record(RECORD, seen)


def test_a_new_format_of_records_leaves_trials_readable_to_this_release(monkeypatch):
    trial = Trial(RECORD.opts, Outcome.TIMED, 0.5)
    with monkeypatch.context() as later_release:
        later_release.setattr(Record, "FORMAT", 3)
        packed_record, packed_trial = wire.pack(RECORD), wire.pack(trial)
    assert wire.is_newer(Record, packed_record)
    assert wire.unpack(Trial, packed_trial) == trial


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("10m", 600), ("2H", 7200), ("1h 30m", 5400), (2.5, 2.5)])
def test_budgets(text, seconds):
    assert settings.seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "0s", "-5s", "10x", "10ms", "1,5m", "nan", "inf", "m"])
def test_malformed_budgets(text):
    with pytest.raises(UsageError, match="malformed budget"):
        settings.seconds(text)
