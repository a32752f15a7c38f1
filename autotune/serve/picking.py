"""Pick the records that may serve a kernel. `run`, `replay` and the export to tinygrad's cache all ask here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.compiler import version
from autotune.db.migrations.targets import stands_for
from autotune.model import similarity
from autotune.model.candidate import DEFAULT
from autotune.model.record import Pair, Record, Verdict, Verified
from autotune.model.target import Target
from autotune.serve.offers import Answer, Offer
from autotune.store import EVERY_TARGET, KernelRecords, read_record, readable

_MOST_BUILDS = 3  # each costs a compile if its code turns out to differ
_MOST_SIMILAR = 2  # each may cost a compile and a check
SIMILAR_MARGIN = 1.5  # the least speed-up that counts on a similar target too. `python -m bench.travel` measures it


def pick(kernel: str, target: Target, stored: KernelRecords, similar: bool = False) -> tuple[list[Record], Answer]:
    """The records to try, best first, and what they offer. Raises FormatError if the target's own is damaged."""
    if (data := stored.records.get(target.key, stored.records.get(EVERY_TARGET))) is not None:
        record = read_record(data, Pair(kernel, target.key))
        return [record], Answer(offers_of(record, target))
    records = records_in(stored, kernel)
    if renamed := [each for each in records if stands_for(each.target, target)]:
        return renamed[:1], Answer(offers_of(renamed[0], target))
    others = of_family(records, target)
    if others and _same_generator(others[0].target, target):
        return others[:1], Answer(offers_of(others[0], target))
    # Another tinygrad build's record serves if it names its code, and that comes out the same here.
    by_offers = {offers_of(each, target): each for each in others if each.plain.code}
    chosen = list(by_offers.items())[:_MOST_BUILDS]
    cause = _why_missing(target, records, stored.submitted)
    if similar and (winners := _similar_winners(records, target)):
        wide = [(offers, each) for each in winners if (offers := _similar_offers(each, target))]
        chosen += wide[:_MOST_SIMILAR]
        cause += "" if chosen else f" where it gained under {SIMILAR_MARGIN:g}x"
    offers = tuple(dict.fromkeys(offer for each, _ in chosen for offer in each))
    return [record for _, record in chosen], Answer(offers, cause)


def records_in(stored: KernelRecords, kernel: str) -> list[Record]:
    return [each for data in stored.records.values() if (each := readable(Record, data)) and each.kernel == kernel]


def of_family(records: Sequence[Record], target: Target) -> list[Record]:
    """The records of targets that differ in tinygrad's build at most, the likeliest to serve first."""
    return sorted(
        (each for each in records if each.target.family == target.family),
        key=lambda each: (not _same_generator(each.target, target), each.verdict is Verdict.UNSEARCHED, -each.created),
    )


def offers_of(record: Record, target: Target) -> tuple[Offer, ...]:
    """One for each of its candidates. Each names the binary that needs no check here, if there is one."""
    trusts_binaries = similarity.runs_binaries_of(record.target, target) and not record.is_outdated
    return tuple(
        Offer(
            each.candidate if record.verdict is Verdict.TUNED else DEFAULT,
            record.verdict,
            record.default_s,
            each.seconds,
            "" if _wins_whatever_its_code(each, record, target) else each.code,
            binary=each.binary if trusts_binaries else "",
            startup_calls=record.calls if record.startup else 0,
        )
        for each in record.candidates
    )


def _wins_whatever_its_code(candidate: Verified, record: Record, target: Target) -> bool:
    """Another build of tinygrad may read opts differently, or have a better default. Our generators only improve."""
    return _same_generator(record.target, target) or bool(candidate.candidate.recipe and _is_wide(candidate, record))


def _is_wide(candidate: Verified, record: Record) -> bool:
    return 0 < candidate.seconds * SIMILAR_MARGIN <= record.default_s


def _similar_winners(records: Sequence[Record], target: Target) -> list[Record]:
    """The tuned records of similar targets that name their code, the likeliest to serve well first."""
    return sorted(
        (
            each
            for each in records
            if each.winners and each.candidates[0].code and each.default_s > 0
            if each.target.family != target.family and similarity.is_similar(each.target, target)
        ),
        key=lambda each: (
            not _same_generator(each.target, target),
            each.target.model != target.model,
            each.tuned_s / each.default_s,
            each.target.key,
        ),
    )


def _similar_offers(record: Record, target: Target) -> tuple[Offer, ...]:
    """One for each of its candidates that won by the margin."""
    offers = zip(offers_of(record, target), record.candidates)
    return tuple(replace(offer, is_similar=True) for offer, each in offers if each.code and _is_wide(each, record))


def _same_generator(theirs: Target, ours: Target) -> bool:
    return version.same_generator(theirs.tinygrad, ours.tinygrad)


def _why_missing(target: Target, records: Sequence[Record], was_submitted: bool) -> str:
    if not records:
        return "submitted but not tuned yet" if was_submitted else "never submitted"
    return f"tuned only for {target.unlike(each.target for each in records)}"
