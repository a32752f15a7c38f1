import asyncio
from dataclasses import replace

import pytest

from autotune.model.candidate import Candidate
from autotune.model.program import KernelInstance
from autotune.model.record import CHECK_VERSION, Verdict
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
        instance, binary = KernelInstance(workload.kernels[index]), ""
        if measurer.can_build(instance, Candidate(opts)):
            binary = measurer.served(instance, Candidate(opts)).binary
        fields = {"code": code, "check": CHECK_VERSION, "binaries": (binary, "")}
        record = record_of(workload.entries[index].kernel, where, verdict, opts, 2.0, 1.0, **fields)
        assert store.replace_record(record, store.records([record.pair])[0][1])
        return record

    return write
