"""A program whose own environment has release 0.1.0 of autotune runs that release's hook. This answers it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from autotune.compiler.serving.offers import MISSED, UNUSABLE, Question, Runs
from autotune.db import wire
from autotune.lookup.resolver import Resolver
from autotune.types import Candidate, Target


@dataclass(frozen=True)
class _Extras:
    """What such a hook adds to a question."""

    FORMAT: ClassVar[int] = 1

    former: Target | None = None


def read_question(packed: bytes) -> Question:
    question = wire.unpack(Question, packed)
    return replace(question, target=_with_alias(question.target, wire.unpack(_Extras, packed).former))


def find(resolver: Resolver, target: Target, kernels: Sequence[str]) -> Mapping[str, Candidate]:
    """The first hooks take only plain opts, of their own target, and report nothing back."""
    found, runs = {}, []
    for kernel, answer in zip(kernels, resolver.offers(Question(target, tuple(kernels)))):
        if not answer.cause:
            found[kernel] = answer.offers[-1].candidate
        state = MISSED if answer.cause else answer.offers[0].state
        runs.append(Runs(kernel, target.key, target.device, state, answer.cause, calls=1))
    resolver.report(runs)
    return found


def answer(resolver: Resolver, method: str, packed: bytes | None, *args: Any) -> Any:
    target = wire.unpack(Target, packed) if packed else None
    if method == "find" and target:
        kernels, *alias = args
        found = find(resolver, _with_alias(target, *(wire.unpack(Target, each) for each in alias)), kernels)
        return {kernel: candidate.opts for kernel, candidate in found.items()}
    kernel, reason = args
    if target and kernel:
        resolver.report([Runs(kernel, target.key, target.device, MISSED, UNUSABLE)])
    return resolver.failed(reason, kernel or "")


def _with_alias(target: Target, alias: Target | None = None) -> Target:
    return replace(target, aliases=((alias.model, alias.compiler),)) if alias else target
