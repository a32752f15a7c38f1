"""A store's size costs a program little, and never a hit."""

import math
import os
import shutil
from dataclasses import replace

from autotune.cli import output
from autotune.db import batches, exports, wire
from autotune.db.connection import Connection
from autotune.db.export_index import ExportIndex
from autotune.model.kernel import Kernel
from autotune.serve.redis_reader import WAIT_S, Reader
from autotune.store import Store, read_record
from tests.records import in_process
from tests.support import ROOT


def test_only_the_records_asked_for_are_decoded(put, tmp_path, monkeypatch):
    record, kernels = put(), [Kernel(bytes([at])) for at in range(200)]
    records = [replace(record, kernel=each.key, layer=f"{at % 50:016x}") for at, each in enumerate(kernels)]
    exports.write(tmp_path / "file", exports.Export(tuple(map(exports.Item, records)), tuple(kernels), {}))
    decoded, decode = [], wire.decode
    monkeypatch.setattr(wire, "decode", lambda *args: decoded.append(args) or decode(*args))
    index = ExportIndex(tmp_path / "file")
    assert index.records(kernels[7].key) == [records[7]]
    assert (index.records("0" * 64), len(decoded)) == ([], 1)
    assert index.of_layer(records[7].layer) == records[7::50]
    assert index.kernel_or_empty(kernels[7].key) == kernels[7]


def test_a_released_export_is_read_by_its_index_as_it_is_read_whole():
    [path] = (each for each in (ROOT / "tests/samples/1").iterdir() if "export" in each.name)
    records, index = [item.record for item in exports.read(path).items], ExportIndex(path)
    assert records
    assert all(record in index.records(record.kernel) for record in records)


def test_an_embedded_store_that_is_slow_to_load_is_waited_for(put, tmp_path, monkeypatch):
    record = put()
    monkeypatch.delenv("AUTOTUNE_REDIS_URL")
    with Connection() as connection:
        assert Store(connection.redis).replace_record(record, b"")
    slow = tmp_path / "redis-server"
    slow.write_text(f'#!/bin/sh\nsleep {3 * WAIT_S}\nexec {shutil.which("redis-server")} "$@"\n')
    slow.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    reader = Reader(None)
    [found] = reader.read([record.kernel])
    reader.close()
    assert read_record(found.records[record.target.key], record.pair) == record


def test_a_long_pass_over_the_records_shows_its_progress_and_a_short_one_none(put, tmp_path, monkeypatch):
    put(index=0), put(index=1)
    monkeypatch.setattr(batches, "_BATCH", 1)
    monkeypatch.setattr(output, "_QUIET_S", math.inf)
    assert in_process("ls").stderr == ""
    monkeypatch.setattr(output, "_QUIET_S", -1.0)
    assert in_process("ls").stderr == "reading: 0 of 2\nreading: 1 of 2\n"
    assert "exporting: 1 of 2\n" in in_process("export", tmp_path / "file").stderr
    assert "importing: 1 of 2\n" in in_process("import", tmp_path / "file").stderr
