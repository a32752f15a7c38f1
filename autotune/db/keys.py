"""Every Redis key. docs/formats.md says what each holds."""

from __future__ import annotations

from autotune.model.record import Pair

PREFIX = "autotune:1:"
SUBMISSIONS = f"{PREFIX}submissions"
WORKLOADS = f"{PREFIX}workload-names"
WORKERS = f"{PREFIX}workers"
TOTALS = f"{PREFIX}totals"
LOOKUPS = f"{PREFIX}lookups"
WITHDRAWN = f"{PREFIX}withdrawn"

ASKED_KEPT_S = 86400  # a kernel that missed is submitted at most once in this long
TRIALS_KEPT_S = 30 * 86400  # from a kernel's last trial
SUBMISSIONS_KEPT_S = 7 * 86400  # from when the first target finishes, or it is cancelled


def kernel(key: str) -> str:
    return f"{PREFIX}kernel:{key}"


def records(kernel_key: str) -> str:
    return f"{PREFIX}records:{kernel_key}"


def sizes(layer: str, family: str) -> str:
    return f"{PREFIX}sizes:{layer}:{family}"


def trials(pair: Pair) -> str:
    return f"{PREFIX}trials:{pair}"


def structure(pair: Pair) -> str:
    return f"{PREFIX}anatomy:{pair}"


def progress(pair: Pair) -> str:
    return f"{PREFIX}progress:{pair}"


def settled(pair: Pair) -> str:
    return f"{PREFIX}settled:{pair}"


def lease(pair: Pair) -> str:
    return f"{PREFIX}lease:{pair}"


def reply(pair: Pair) -> str:
    return f"{PREFIX}reply:{pair}"


def starts(pair: Pair) -> str:
    return f"{PREFIX}starts:{pair}"


def asked(pair: Pair) -> str:
    return f"{PREFIX}asked:{pair}"


def workload(name: str) -> str:
    return f"{PREFIX}workload-kernels:{name}"


def searched(device: str) -> str:
    return f"{PREFIX}searched:{device}"


def learned(hardware: str) -> str:
    return f"{PREFIX}learned:{hardware}"


def peaks(hardware: str) -> str:
    return f"{PREFIX}peaks:{hardware}"


def submission(submission_id: str) -> str:
    return f"{PREFIX}submission:{submission_id}"


def checkpoint(submission_id: str) -> str:
    return f"{PREFIX}checkpoint:{submission_id}"


def ledger(submission_id: str) -> str:
    return f"{PREFIX}ledger:{submission_id}"


def events(submission_id: str) -> str:
    return f"{PREFIX}events:{submission_id}"


def closed(hardware: str) -> str:
    return f"{PREFIX}closed:{hardware}"


def planning(hardware: str) -> str:
    return f"{PREFIX}planning:{hardware}"


def worker(name: str) -> str:
    return f"{PREFIX}worker:{name}"


def queue(hardware: str) -> str:
    """RQ's name for it; RQ puts its own prefix in front."""
    return f"autotune-1-{hardware}"
