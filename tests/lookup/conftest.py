import asyncio
from dataclasses import replace

import pytest

from autotune.types import Verdict
from autotune.workloads.capture import Command, capture
from tests.records import OPTS
from tests.support import program, record_of


@pytest.fixture(scope="session")
def workload():
    return asyncio.run(capture(Command(tuple(program("layer.py"))), None))


@pytest.fixture
def put(store, measurer, workload):
    """Stores a record for one of layer.py's two kernels."""

    def write(opts=OPTS, index=0, verdict=Verdict.TUNED, code="", **target):
        where = replace(measurer.device.target, **target)
        record = record_of(workload.entries[index].kernel, where, verdict, opts, 2.0, 1.0, code=code)
        assert store.replace_record(record, store.records([record.pair])[0][1])
        return record

    return write
