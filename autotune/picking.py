"""Pick the records that may serve a kernel. `run`, `replay` and the export to tinygrad's cache all ask here."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.compiler import version
from autotune.compiler.serving.offers import Answer, Offer
from autotune.store import EVERY_TARGET, KernelRecords, read_record, readable
from autotune.types import DEFAULT, Pair, Record, Target, Verdict

_MOST_BUILDS = 3  # each costs a compile if its code turns out to differ


def pick(kernel: str, target: Target, stored: KernelRecords) -> tuple[list[Record], Answer]:
    """The records to try, best first, and what they offer. Raises FormatError if the target's own is damaged."""
    for name in target.names:
        if (data := stored.records.get(name.key, stored.records.get(EVERY_TARGET))) is not None:
            record = read_record(data, Pair(kernel, name.key))
            return [record], Answer(offers_of(record, target))
    others = of_family(kernel, target, stored.records)
    if others and _same_generator(others[0].target, target):
        return others[:1], Answer(offers_of(others[0], target))
    # Another tinygrad build's record serves if it names its code, and that comes out the same here.
    by_offers = {offers_of(each, target): each for each in others if each.plain.code}
    chosen = list(by_offers.items())[:_MOST_BUILDS]
    offers = tuple(dict.fromkeys(offer for each, _ in chosen for offer in each))
    return [record for _, record in chosen], Answer(offers, _why_missing(target, stored))


def of_family(kernel: str, target: Target, held: Mapping[str, bytes]) -> list[Record]:
    """The records of targets that differ in tinygrad's build at most, the likeliest to serve first."""
    records = [record for data in held.values() if (record := readable(Record, data))]
    return sorted(
        (each for each in records if each.kernel == kernel and each.target.family == target.family),
        key=lambda each: (not _same_generator(each.target, target), each.verdict is Verdict.UNSEARCHED, -each.created),
    )


def offers_of(record: Record, target: Target) -> tuple[Offer, ...]:
    """One for each of its candidates. Our own generators make a recipe's code, so its hash is always compared."""
    is_trusted = _same_generator(record.target, target)
    return tuple(
        Offer(
            each.candidate if record.verdict is Verdict.TUNED else DEFAULT,
            record.verdict,
            record.default_s,
            each.seconds,
            "" if is_trusted and not each.candidate.recipe else each.code,
        )
        for each in record.candidates
    )


def _same_generator(theirs: Target, ours: Target) -> bool:
    return version.same_generator(theirs.tinygrad, ours.tinygrad)


def _why_missing(target: Target, stored: KernelRecords) -> str:
    others = [record.target for data in stored.records.values() if (record := readable(Record, data))]
    if not others:
        return "submitted but not tuned yet" if stored.submitted else "never submitted"
    return f"tuned only for {target.unlike(others)}"
