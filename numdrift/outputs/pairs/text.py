"""Do two generators make the same token ids and write the same text? Each function gives findings by question."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from numdrift.engines.reference import Reference
from numdrift.outputs.logprobs.comparison import ABOUT_SAMPLES, LogprobComparison
from numdrift.outputs.logprobs.errors import shared_length
from numdrift.outputs.logprobs.findings import CONTEXT_TOKENS
from numdrift.protocol.generation import Continuation
from numdrift.records.logprob_captures import LogprobCapture
from numdrift.records.results import HEALTHY, Finding, Verdict
from numdrift.records.wording import count, excerpt, size


def token_ids_finding(one: LogprobCapture, other: LogprobCapture) -> dict[str, Finding]:
    """A server may tell only the number of ids."""
    pairs = [pair for kind in one.token_ids for pair in zip(one.token_ids[kind], other.token_ids.get(kind, []))]
    if not pairs:
        return {}

    def differ(first: list[int] | int, second: list[int] | int) -> bool:
        if isinstance(first, list) and isinstance(second, list):
            return first != second
        return len({ids if isinstance(ids, int) else len(ids) for ids in (first, second)}) > 1

    total = count(len(pairs), "prompt")
    if differing := sum(differ(*pair) for pair in pairs):
        summary = f"The two sides split {differing} of {total} into different tokens."
        return {"token ids": Finding("", "defect", summary, "tokenizer")}
    if not all(isinstance(ids, list) for pair in pairs for ids in pair):
        summary = f"Only the numbers of tokens could be compared, and they agree for {total}."
        return {"token ids": Finding("", "not-run", summary)}
    return {"token ids": Finding("", "identical", f"Both sides give the same token ids for {total}.")}


def _preference(row: Continuation, step: int, rival: int) -> float:
    """By how much a side prefers its own token; at least so much, if the rival is not in its top list."""
    own, top = row.logprobs[step], dict(row.top[step])
    return float("nan") if own is None else own - top.get(rival, min(top.values(), default=own))


def greedy_finding(
    one: LogprobCapture, other: LogprobCapture, reference: Reference, verdict_on: Callable[[float], Verdict]
) -> dict[str, Finding]:
    """Only each text's first fork counts, since the sides continue different texts after it."""
    first, second = (side.generations["greedy"] for side in (one, other))
    rows = [row for row in range(len(first.rows)) if first.rows[row].tokens and second.rows[row].tokens]
    rows = [row for row in rows if first.prompts[row] == second.prompts[row]]
    if not rows:
        return {}
    forks, texts = [], count(len(rows), "greedy text")
    for row in rows:
        a, b = first.rows[row], second.rows[row]
        if (step := shared_length(a.tokens, b.tokens)) < min(len(a.tokens), len(b.tokens)):
            margin = abs(_preference(a, step, b.tokens[step])) + abs(_preference(b, step, a.tokens[step]))
            forks.append((margin, row, step))
    if not forks:
        return {"greedy text": Finding("", "identical", f"Both sides write the same {texts}.", metrics={"forks": 0})}
    margin, row, step = max(forks)
    verdict, at = verdict_on(margin), len(first.prompts[row]) + step
    summary = f"{len(forks)} of {texts} differ"
    if verdict in HEALTHY:
        summary += f", but only from near ties, where the two tokens' logprobs are at most {size(margin)} apart."
    else:
        summary += f". At token {step} of text {row}, the sides disagree by {size(margin)} about which is more likely."
        pieces = [first.sequences[row][:at][-CONTEXT_TOKENS:], [first.sequences[row][at]], [second.sequences[row][at]]]
        if reference.runs:
            context, own, theirs = (excerpt(t, 120) for t in reference.cached("decode", rows=pieces).body["texts"])
            summary += f' After "{context}", the engine picks "{own}" and the other side picks "{theirs}".'
    metrics = {"forks": len(forks), "first_fork": min(fork[2] for fork in forks), "largest_margin": margin}
    return {"greedy text": Finding("", verdict, summary, metrics=metrics)}


def sample_findings(judged: Sequence[LogprobComparison]) -> dict[str, Finding]:
    """Only where the reference tells the sides apart."""
    found = {}
    for question in ABOUT_SAMPLES:
        answers = [(side.subject, answer) for side in judged if (answer := side.answer(question))]
        wrong = [f"In {name}: {answer.summary}" for name, answer in answers if answer.verdict == "defect"]
        conventions = [answer.metrics["convention"] for _, answer in answers if "convention" in answer.metrics]
        if len(wrong) == 1:
            found[question] = Finding("", "defect", wrong[0], "sampler")
        elif len(set(conventions)) == 2:
            summary = (
                f"The logprobs of sampled tokens are `{conventions[0]}` here, and `{conventions[1]}` on the other side."
            )
            found[question] = Finding("", "defect", summary, "sampler")
    return found
