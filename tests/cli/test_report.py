"""What the commands say of a made-up store, and what they do with a kernel's id."""

import math
import re
from dataclasses import replace

import pytest
from tinygrad import Tensor

from autotune.cli import output
from autotune.db import exports, keys, wire
from autotune.fleet import presence, status
from autotune.fleet.presence import Activity, Heartbeat, Presence
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import BARE, Candidate, Opt, Recipe
from autotune.model.kernel import Work
from autotune.model.progress import Progress
from autotune.model.record import Pair, Verdict
from autotune.model.submission import Search, Terms
from autotune.model.target import Peaks
from autotune.model.text import digest
from autotune.model.trial import UNCHECKED, Outcome, Trial
from autotune.model.workload import Entry, Workload
from tests.in_process import CommandsInProcess
from tests.records import RIGHT, StoredSum
from tests.support import HARDWARE, SAMPLES, changed, program, record_of, workload_of

SLOW = Pair(digest("slow") * 4, HARDWARE.key)
RECIPES = SAMPLES / "recipes" / "version-1"


@pytest.fixture
def command(tmp_path):
    with CommandsInProcess(tmp_path) as commands:
        yield commands


@pytest.fixture
def submission(store):
    """`quick` was the heaviest until it was tuned, `slow` now is, and 30 kernels take microseconds."""
    times = {"quick": (0.1, 0.004), "slow": (0.02, 0.006)} | {f"tiny{n}": (2e-6, 2e-6) for n in range(30)}
    entries = [Entry(digest(name) * 4, 1, name, "8x8") for name in times]
    entries[1] = replace(entries[1], line="<b>.py:31", backward=True)
    submissions = Submissions(store)
    made, _ = submissions.add(Workload("loop", tuple(entries), ()), None, Terms(Search()))
    submissions.open_for(HARDWARE)
    for entry in entries:
        work = Work(3.6e8, 1.2e7) if entry.label in ("quick", "slow") else Work(8, 64)
        record = record_of(
            entry.kernel, HARDWARE, Verdict.TUNED, (Opt("UPCAST", 0, 4),), *times[entry.label], work=work
        )
        store.replace_record(record, b"")
        store.redis.set(keys.progress(record.pair), wire.pack(Progress(made.created, cores=2)))
    for cores in (1, 2, 8):
        store.put_peaks(HARDWARE, Peaks(60e9 * cores, 10e9, ((1 << 25, 50e9),), cores))
    return made.id


def test_the_table_goes_by_the_time_left_and_folds_its_tail(command, submission):
    text = command("report", submission).stdout
    slow, quick, tail = text.splitlines()[5:8]
    assert re.match(rf"{digest('slow')[:8]} +59.6% +slow +8x8 +<b>.py:31 backward .* 2.0 +50% arithmetic", slow)
    assert " quick " in quick and re.search("0.6% +30 more", tail) and "tiny1" not in text
    assert "Limits of 2 cores: 120 GFLOPS" in text
    assert command("report", submission, "--all").stdout.count(" 2.00 us ") == 2 * 30


def test_a_narrow_terminal_gets_whole_words(command, submission, monkeypatch):
    console = output.console()
    console.width = 80
    monkeypatch.setattr(output, "console", lambda: console)
    lines = command("report", submission).stdout.splitlines()
    assert lines[5] == "  slow 8x8, <b>.py:31 backward: register tile"
    assert max(map(len, lines[3:10])) <= 80


def change_slow(store, **fields):
    [(record, expected)] = store.records([SLOW])
    assert store.replace_record(changed(record, **fields), expected)


def everywhere(command, submission):
    """The table, the page, and the JSON of the kernel `slow`."""
    command("report", submission, "--html", "page.html")
    [slow] = (each for each in command.json("report", submission)["targets"][0]["kernels"] if each["label"] == "slow")
    return command("report", submission).stdout, (command.folder / "page.html").read_text(), slow


def test_what_won_is_said_in_words_and_its_numbers_are_left_to_the_json(command, store, submission):
    tiles = Candidate.of(Recipe.of("tiles", lanes=8, grain=1))
    change_slow(store, recipe=Recipe.of("hoist", (BARE, tiles, tiles)), threads=2)
    *shown, slow = everywhere(command, submission)
    assert slow["winner"] == "repeated work done once, tiled product, on 2 threads" and "lanes=8" in slow["recipe"]
    assert all(slow["winner"] in text and "lanes" not in text and "UPCAST" not in text for text in shown)


def test_the_check_s_refusals_are_counted_with_their_commonest_reason(command, store, submission):
    outcomes = [
        (Outcome.WRONG, "it writes to an input"),
        *((Outcome.WRONG, f"it is {times} times <off>") for times in (3.5, 2e9)),
        (Outcome.ILLEGAL, f"{UNCHECKED}nothing changes its output"),
        *[(Outcome.ILLEGAL, "it does not compile")] * 3,
    ]
    trials = [Trial((Opt("UPCAST", 0, at),), outcome, detail=why) for at, (outcome, why) in enumerate(outcomes)]
    store.redis.set(keys.progress(SLOW), wire.pack(store.progress([SLOW])[0].with_refusals(trials * 2)))
    text, page, slow = everywhere(command, submission)
    assert (slow["refused"], slow["refused_why"]) == (4, "it is 3.5 times <off>")
    assert re.search("arithmetic +4 +register tile", text) and "candidates: it is 3.5 times <off>" in text
    assert '"number">4</td><td>register tile' in page and "times &lt;off&gt;" in page


def test_an_estimated_default_is_marked(command, store, submission):
    assert "~" not in command("report", submission).stdout
    change_slow(store, estimated=True)
    *shown, slow = everywhere(command, submission)
    assert slow["estimated"]
    assert all("~20.0 ms" in text and "~6.00" not in text and "~120 ms by default" in text for text in shown)


def test_the_progress_line_says_how_long_the_workers_have_left(store, submission, capsys):
    report = status.report(store, Submissions(store), submission)
    target = replace(report.targets[0], spent_s=20.0, workers=2)
    with output.live_progress() as show:
        show(replace(report, state="running", detail="", budget_s=60.0, targets=(target,)))
    assert capsys.readouterr().err.endswith("so far, up to 20 s left\n")


def test_the_json_keeps_every_kernel_in_its_released_order(command, submission):
    [target] = command.json("report", submission)["targets"]
    quick, slow, *rest = target["kernels"]
    assert (quick["label"], len(rest), target["peaks"]["cores"]) == ("quick", 30, 2)
    assert (slow["line"], slow["backward"], slow["limit"], slow["threads"]) == ("<b>.py:31", True, "arithmetic", 1)
    assert [slow[name] for name in ("share", "gb_per_s", "of_limit")] == pytest.approx([0.596, 2, 0.5], abs=1e-3)


def test_the_roofline_puts_a_kernel_at_half_of_its_limit_that_far_under_the_roof(command, submission, tmp_path):
    command("report", submission, "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    plot = page[page.index('aria-label="Roofline"') :]
    slow, quick = map(float, re.findall(r'<circle cx="[\d.]+" cy="([\d.]+)"', plot))
    roof = float(re.search(r'y2="([\d.]+)" stroke="#1c2430" stroke-width="2"', plot)[1])
    assert (slow - roof) / (quick - roof) == pytest.approx(math.log(0.5) / math.log(0.75), rel=0.01)
    assert "<b>" not in page and "<summary>30 more" in page


def test_workers_are_listed_with_what_they_do(command, store):
    assert "no workers" in command("workers").stdout
    idle = Presence(HARDWARE, "CPU", "a", pid=7, activity=Activity())
    submission, _ = Submissions(store).add(Workload("bert", (Entry("aa", 1, "", ""),), ()), None, Terms(Search()))
    busy = Activity("search", submission.id, ("3fa2b1c9 matmul 8x8", "another"), store.now() - 60)
    with (
        Heartbeat(store, idle),
        Heartbeat(store, replace(idle, host="b")) as second,
        second.doing(busy),
        Heartbeat(store, replace(idle, host="c", sick=True)),
    ):
        listed, text = command.json("workers"), command("workers").stdout
    assert [each["state"] for each in listed] == ["idle", "search", "sick"]
    assert (listed[1]["target"], listed[1]["pid"], listed[1]["for_s"] >= 60) == (str(HARDWARE), 7, True)
    assert f"searching 3fa2b1c9 matmul 8x8 and 1 more, of bert ({submission.id}), for " in text


def test_a_worker_of_another_release_is_not_counted_on_and_is_pointed_out(command, store, monkeypatch):
    with monkeypatch.context() as other_release:
        other_release.setattr(Presence, "FORMAT", 1)
        Heartbeat(store, Presence(HARDWARE, "CPU", "a"))._beat()
    submission, joined = Submissions(store).add(Workload("b", (Entry("aa", 1, "", ""),), ()), None, Terms(Search()))
    assert joined == []
    for said in (command("workers").stderr, command("status", submission.id).stdout):
        assert "1 worker runs another release" in said and "upgrade them together" in said


def test_an_export_is_listed_with_no_redis(command, home):
    export, away = SAMPLES / "1" / "export", {"AUTOTUNE_REDIS_URL": "no URL"}
    [record] = command.json("store ls", "--file", export, "--workload", "dummy", "--target", "CPU", env=away)
    assert record["kernel"][:12] in command("store", "ls", "--file", export).stdout
    assert command.json("store ls", "--file", export, "--target", "AMD") == []
    assert "the file has: dummy" in command("store", "ls", "--file", export, "--workload", "bert", code=1).stderr
    assert "is not a file from" in command("store", "ls", "--file", __file__, code=1).stderr
    assert not home.exists()


def test_a_rewrite_s_parts_are_shown_with_their_times_and_source(command, store):
    export = exports.read(RECIPES)
    [record] = [item.record for item in export.items if item.record.best.kind == "split"]
    store.put_kernels(export.kernels)
    store.replace_record(replace(record, shares=(0.75, 0.25), threads=4), b"")
    text = command("store", "show", record.kernel[:8].upper(), "--src").stdout
    assert "tuned on 4 threads" in text
    assert re.search(r"// part 1 of 2: [\d.]+ .s.*void .*// part 2 of 2: [\d.]+ .s.*void ", text, re.DOTALL)
    [shown] = command.json("store show", record.kernel[:8], "--src")
    assert [part["seconds"] / record.tuned_s for part in shown["parts"]] == pytest.approx([0.75, 0.25])
    assert (shown["threads"], shown["source"]) == (4, "\n".join(part["source"] for part in shown["parts"]))


def test_source_that_is_not_what_was_timed_says_so(command, store, measurer):
    kernel = StoredSum(store, measurer)
    timed = measurer.program(kernel.instance, kernel.hold(RIGHT).best)

    def shown(**fields):
        kernel.hold(RIGHT, **fields)
        [found] = command.json("store show", "--src")
        return found["source"], found["source_note"]

    source, note = shown(code=timed.code)
    assert (source in timed.source, len(source) > 100, note) == (True, True, "")
    assert "other code than was timed" in shown(code="0" * 16)[1]
    store.delete_kernel(kernel.kernel.key)
    assert shown() == (None, "its kernel is missing")


def test_one_settled_kernel_gets_more_search_by_its_id(warm_cli, store, measurer, monkeypatch):
    kernel, told = StoredSum(store, measurer), []
    kernel.searched({RIGHT: 0.9}, holder=RIGHT, promise={})
    assert kernel.tune().trials == 0
    beat = Heartbeat._beat
    monkeypatch.setattr(Heartbeat, "_beat", lambda self: (beat(self), told.extend(presence.workers(store))))
    its_id = kernel.kernel.key[:8]
    assert warm_cli.json("tune", "--kernel", its_id, "--budget", "0.01s")["trials"] > 0
    assert ("search", (f"{its_id} sum 8 / 509",)) in [(each.activity.phase, each.activity.kernels) for each in told]
    assert list(store.workloads()) == ["test"]
    [compared] = warm_cli.json("compare", "--kernel", its_id, "--methods", "heuristic")["kernels"]
    assert compared["kernel"] == kernel.kernel.key


def test_compare_picks_a_workload_s_kernel_by_its_id(warm_cli):
    key = workload_of(Tensor.empty(64, 256).max(1)).entries[0].kernel
    result = warm_cli.json("compare", "--methods", "heuristic", "--kernel", key[:8], "--", *program("layer.py"))
    assert [(each["index"], each["label"]) for each in result["kernels"]] == [(1, "max")]


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (("tune", "--kernel", "matmul"), 2, "'matmul' is not a kernel's id"),
        (("tune", "--kernel", "ffff"), 1, "no stored kernel has the id ffff"),
        (("tune", "--kernel", "ab"), 2, "2 kernels start with ab, such as ab1"),
        (("compare", "--kernel", "ab1"), 1, "is no longer in the store"),
        (("tune", "--kernel", "ab1", "--model", "dummy"), 2, "takes the place of a workload"),
        (("tune",), 2, "name one workload"),
        (("compare", "--kernel", "-1", "--model", "dummy"), 2, "'-1' is not a kernel's id"),
    ],
)
def test_a_bad_id_is_named(command, store, args, code, cause):
    for key in ("ab1", "ab2"):
        store.replace_record(record_of(key.ljust(64, "0"), HARDWARE, Verdict.DEFAULT, (), 1.0, 1.0), b"")
    assert cause in command(*args, code=code).stderr
