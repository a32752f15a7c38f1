import re
from html.parser import HTMLParser

import pytest

from autotune.cli import page
from autotune.fleet import status
from autotune.fleet.lease import Lease
from autotune.fleet.submissions import Submissions
from autotune.model.candidate import Opt
from autotune.model.progress import Progress
from autotune.model.record import Verdict
from autotune.model.submission import Search, Terms
from autotune.model.trial import Outcome, Trial
from autotune.model.workload import Entry, Workload
from tests.support import HARDWARE, record_of

HOSTILE = "<script>alert(1)</script><img src=x>"


@pytest.fixture
def submission(store):
    """One kernel, called twice, that went from 4 s to 2 s after 3 s of search and to 1 s after 7 s."""
    submissions = Submissions(store)
    workload = Workload(HOSTILE, (Entry("k", 2, HOSTILE, HOSTILE),), (), (HOSTILE,))
    made, _ = submissions.add(workload, None, Terms(Search()))
    submissions.open_for(HARDWARE)
    record = record_of("k", HARDWARE, Verdict.TUNED, (Opt(HOSTILE),), 4.0, 1.0)
    lease = Lease(store, record.pair, HARDWARE, [made.id])
    lease.acquire()
    for axis, outcome in enumerate((Outcome.WRONG, Outcome.WRONG, Outcome.TIMED_OUT)):
        lease.save(Progress(made.created), Trial((Opt("UPCAST", axis, 4),), outcome))
    store.replace_record(record, b"")
    for spent_s, saved in [(3, 0.5), (7, 0.25)]:
        submissions.announce(made.id, "record", HARDWARE, "k", spent_s=spent_s, saved=saved)
    return made.id


def test_the_page_stands_alone_and_users_text_stays_text(cli, submission, tmp_path):
    cli("report", submission, "--html", "page.html")
    text, tags, parser = (tmp_path / "page.html").read_text(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(text)
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert "polyline" in tags
    assert text.count("&lt;script&gt;alert(1)") == text.count("alert(1)") > 0
    assert re.search(r"candidate wrong</td><td[^>]*>2<.*candidate timed out</td><td[^>]*>1<", text)


def test_the_timeline_steps_down_at_each_record(store, submission):
    [target] = status.report(store, Submissions(store), submission).targets
    assert page.timeline(Submissions(store), submission, target)[:-1] == [(0, 8), (3, 8), (3, 4), (7, 4), (7, 2)]
