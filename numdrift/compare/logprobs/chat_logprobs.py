"""Are the logprobs of a server's chat endpoint right? Where it tells no token ids, they judge its template."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from numdrift.causes.catalogue import cause
from numdrift.compare.logprobs.chat_probes import CHAT_PROBES, features_of
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Public, Sentence, paragraph, say
from numdrift.records.wording import count, listing, size

if TYPE_CHECKING:
    from numdrift.compare.logprobs.comparison import LogprobComparison

ONE_CONVERSATION = 2  # its few tokens vary more than all together, so its ratio counts half
ANOTHER_PROMPT = cause(
    "chat-template",
    "suspected",
    say("The model may get another prompt than its own template gives. The server tells no token ids."),
)


def chat_finding(comparison: LogprobComparison) -> Finding:
    if comparison.gap_verdict not in HEALTHY:
        return Finding(Sentence(), "not-run", say("The logprobs are off for token ids too."))
    capture = comparison.capture
    tokens = comparison.tokens[comparison.tokens["generation"] == "chat"]
    by_row = {row - capture.first_row("chat"): comparison.ratio_of(own) for row, own in tokens.groupby("row")["error"]}
    ratio = float(np.max([comparison.ratio_of(tokens["error"]), *(own / ONE_CONVERSATION for own in by_row.values())]))
    verdict, metrics = comparison.verdict_on(tokens, ratio), {"noise_ratio": ratio}
    sent = [own for own in capture.exchanges if own.chat_row is not None]
    has_ids = all(isinstance(own.ids, list) for own in sent)
    measured = say(
        "The chat endpoint's logprobs for {} differ from Hugging Face's by {} on average, and rounding explains"
        " about {}.",
        count(len(by_row), "conversation"),
        size(tokens["error"].mean()),
        size(tokens["floor"].mean()),
    )

    def features(is_right: bool) -> set[str]:
        chosen = (own for own in sent if (by_row[own.chat_row] <= comparison.limits.rounding) == is_right)
        return {name for own in chosen for name in features_of(own.prompt)}

    def named(names: set[str]) -> Sentence:
        return listing([Public(name) for name in CHAT_PROBES if name in names], len(names))

    if verdict in HEALTHY:
        covered = features(True) | features(False)
        decided = say("The server tells no token ids, so this judges its template, on {}.", named(covered))
        return Finding(Sentence(), verdict, paragraph(measured, None if has_ids else decided), metrics=metrics)
    only = features(False) - features(True)
    summary = paragraph(
        measured,
        say("Token ids, sent as a prompt, get the right ones."),
        say("It shows with {}.", named(only)) if only and features(True) else None,
    )
    if has_ids:
        return Finding(Sentence(), verdict, summary, metrics=metrics)
    return Finding(Sentence(), verdict, summary, "tokenizer", metrics, [ANOTHER_PROMPT])
