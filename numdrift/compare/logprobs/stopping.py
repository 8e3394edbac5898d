"""Does a text end at the tokens that the model's files name, and at no word?"""

from __future__ import annotations

from numdrift.causes.catalogue import cause
from numdrift.compare.logprobs.exchanges import decoded, special_tokens
from numdrift.compare.logprobs.sampling import generation_config
from numdrift.engines.reference import Reference
from numdrift.records.captures import MAIN, LogprobCapture
from numdrift.records.results import Finding
from numdrift.records.sentences import Public, Sentence, UserText, paragraph, say
from numdrift.records.wording import excerpt, listing

MOST_END_TOKENS = 8
REMEDY = say(
    "Give the engine the model's own generation_config.json and tokenizer files. As a workaround, name the end tokens"
    " in each request's `stop_token_ids` or `stop`."
)


def end_tokens(reference: Reference) -> list[int]:
    """Those of generation_config.json, and the tokenizer's own."""
    stated = generation_config(reference.model).get("eos_token_id")
    tokens = [*(stated if isinstance(stated, list) else [stated]), reference.facts["special_tokens"]["roles"]["eos"]]
    known = [token for token in tokens if type(token) is int and 0 <= token < reference.facts["vocabulary"]]
    return list(dict.fromkeys(known))[:MOST_END_TOKENS]


def stop_finding(capture: LogprobCapture, reference: Reference) -> Finding:
    ends, special = dict(capture.stops), special_tokens(reference)

    def named(tokens: list[int], mark: type[Sentence] = Public) -> Sentence:
        texts = decoded(reference, *([token] for token in tokens))
        return listing([mark(f'"{excerpt(text)}" (id {token})') for token, text in zip(tokens, texts)])

    written = [capture.generations[name] for name in MAIN if name in capture.generations]
    others = sorted({token for own in written for token in own.seen("ended_at")} - ends.keys())
    if passed := [token for token, stops in ends.items() if stops is False]:
        summary = say("A text goes on behind {}, where the model's files say that it ends.", named(passed))
        detail = say("Made to write that token, the engine wrote a further one.")
        found = cause("special-tokens", "confirmed", detail, REMEDY)
        return Finding(Sentence(), "defect", summary, "sampler", {"end_ids": passed}, [found])
    if words := [token for token in others if token not in special]:
        summary = say("A text ends at {}, which is no end token in the model's files.", named(words, UserText))
        detail = say("The engine has another end token, or a stop string of its own.")
        return Finding(
            Sentence(), "defect", summary, "sampler", {}, [cause("special-tokens", "suspected", detail, REMEDY)]
        )
    stopped, untried = ([token for token in ends if ends[token] is own] for own in (True, None))
    summary = paragraph(
        say("A text ends at {}, as the model's files say.", named(stopped)) if stopped else None,
        say("The engine could not be made to write {}.", named(untried)) if untried else None,
        say("It also ends one at {}.", named(others)) if others else None,
    )
    return Finding(Sentence(), "identical" if stopped else "not-run", summary)
