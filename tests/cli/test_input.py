"""Times, names, devices, files and command lines, as people give them."""

import os

import pytest
from tinygrad.helpers import Target

import autotune
from autotune import settings
from autotune.compiler.device.devices import DeviceName
from autotune.db import exports
from autotune.errors import AutotuneError, FormatError, UsageError
from autotune.workloads.models import ModelSpec

DAY = 86400


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), (1.5, 1.5), ("10 min", 600), ("10M", 600), ("1h30m", 5400), (" 1 Hour 30 minutes ", 5400)],
)
def test_budgets(text, seconds):
    assert settings.seconds(text) == seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("6m", 360), ("6MIN", 360), ("6mo", 180 * DAY), ("6 Months", 180 * DAY), ("2w", 14 * DAY), ("1y", 365 * DAY)],
)
def test_ages(text, seconds):
    assert settings.seconds(text, "age") == seconds


@pytest.mark.parametrize("text", ["6M", "6 M", "1y6M"])
def test_an_age_in_m_is_ambiguous(text):
    with pytest.raises(UsageError, match="write 6mo for months or 6min for minutes"):
        settings.seconds(text, "age")


@pytest.mark.parametrize("text", ["", "30", "0d", "-1d", "5ms", "1h30", "1 30m", "1,5h", "d", "9" * 400 + "d"])
def test_malformed_ages(text):
    with pytest.raises(UsageError, match="malformed age"):
        settings.seconds(text, "age")


@pytest.mark.parametrize(
    ("given", "usual"),
    [
        (("BERT", "fp16"), ("bert", "float16")),
        (("Bert_Large", "half"), ("bert-large", "float16")),
        (("ResNet-50", "BF16"), ("resnet50", "bfloat16")),
        (("llama", "fp32"), ("llama", "float32")),
    ],
)
def test_other_spellings_name_the_same_model(given, usual):
    spec = ModelSpec(given[0], dtype=given[1])
    assert (spec.name, spec.dtype) == usual


@pytest.mark.parametrize("text", ["PCI:0-3+AMD", "PCI:0,2+amd:LLVM:gfx1100", ":1+NV", "USB+AMD", "CPU::x86_64,-avx"])
def test_tinygrad_s_own_device_syntax_reaches_it_unchanged(text):
    name, theirs = DeviceName.parse(text), Target.parse(text)
    assert (name.kind, Target.parse(name.dev)) == (theirs.device, theirs)


def test_submit_takes_all_of_these_spellings(server, cli):
    flags = "--model", "DUMMY", "--dtype", "fp16", "--budget", "10 min", "--device", "PCI:0-3+AMD"
    report = cli.json("submit", *flags)
    assert (report["workload"], report["budget_s"]) == (str(ModelSpec("dummy", dtype="float16")), 600)
    assert "AMD" in report["detail"]


def test_a_card_s_index_is_taken_out_of_tinygrad_s_syntax():
    assert DeviceName.parse("PCI:0-3+AMD:2:LLVM") == DeviceName("AMD", 2, "PCI:0-3+AMD:LLVM")


@pytest.mark.parametrize(("start", "cause"), [(b"", "is not a file from"), (b"autotune store\n", "at most 1 GiB")])
def test_a_huge_file_is_refused_without_being_read(tmp_path, start, cause):
    (path := tmp_path / "huge").write_bytes(start)
    os.truncate(path, 1 << 40)  # sparse, and more than any memory
    with pytest.raises(FormatError, match=cause):
        exports.read(path)
    path.unlink()


def test_import_run_and_enable_each_name_a_huge_file_that_is_no_export(cli, tmp_path, caplog):
    (path := tmp_path / "huge").touch()
    os.truncate(path, 1 << 40)
    autotune.enable(store=path)
    said = [cli(*args, code=1).stderr for args in (("store", "import", path), ("run", "--store", path, "--", "true"))]
    path.unlink()
    assert ["is not a file from" in each for each in (*said, *caplog.messages)] == [True] * 3


def test_an_export_too_large_to_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "LARGEST_BYTES", 20)
    with pytest.raises(AutotuneError, match="export it in parts"):
        exports.write(tmp_path / "out", exports.Export((), (), {}))
    assert not (tmp_path / "out").exists()
