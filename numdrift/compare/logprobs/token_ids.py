"""Does the model get the token ids that its own files give for a text or a conversation? If not, which step is off?"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numdrift.causes.catalogue import cause
from numdrift.causes.evidence import merged
from numdrift.causes.families.tokens import special_token_change
from numdrift.compare.logprobs.chat_probes import CHANGES, CHAT_PROBES, features_of, has_several_readings, is_ours
from numdrift.compare.logprobs.exchanges import (
    RENDERED,
    SMALLEST,
    Departure,
    JudgedExchange,
    judged,
    smallest_of_each,
    special_tokens,
    tokenizer_facts,
)
from numdrift.compare.logprobs.passes import why_unavailable
from numdrift.compare.logprobs.prompt_diff import PromptDiff
from numdrift.engines.reference import Reference
from numdrift.protocol.inputs import Input
from numdrift.records.captures import Exchange, LogprobCapture
from numdrift.records.results import Cause, Finding, unjudged
from numdrift.records.sentences import Public, Sentence, UserText, paragraph, say
from numdrift.records.wording import code, count, listing

USE_THE_FILE = say(
    'In a copy of tokenizer_config.json, set `tokenizer_class` to "PreTrainedTokenizerFast", or send token ids made by'
    " `tokenizers.Tokenizer.from_file`. Report it to the authors of transformers."
)
SAME_TOKENIZER = say("Give the engine the model's own tokenizer with its pre-tokenizer, or send token ids.")


def _kinds(found: list[JudgedExchange]) -> Counter[str]:
    return Counter(
        "probe" if own.exchange.probe else "conversation" if own.prompt.is_conversation else "plain prompt"
        for own in sorted(found, key=lambda own: bool(own.exchange.probe))
    )


def _amounts(found: list[JudgedExchange]) -> Sentence:
    """Such as "6 conversations and 9 probes"."""
    return listing([count(number, noun) for noun, number in _kinds(found).items()])


def _shares(some: list[JudgedExchange], found: list[JudgedExchange]) -> Sentence:
    return listing([say("{} of {}", _kinds(some)[noun], count(total, noun)) for noun, total in _kinds(found).items()])


def _features(found: list[JudgedExchange]) -> list[str]:
    had = {name for own in found if own.prompt.is_conversation for name in features_of(own.prompt)}
    return [name for name in CHAT_PROBES if name in had]


def _named(features: list[str]) -> Sentence:
    return listing([Public(name) for name in features], len(features))


@dataclass(frozen=True)
class TokenIdCheck:
    capture: LogprobCapture
    reference: Reference

    @cached_property
    def _all(self) -> list[JudgedExchange]:
        return judged(self.capture, self.reference, self.capture.exchanges) if self.capture.exchanges else []

    @cached_property
    def _sent(self) -> list[JudgedExchange]:
        return [own for own in self._all if own.exchange.probe not in (SMALLEST, RENDERED)]

    @property
    def findings(self) -> dict[str, Finding]:
        found = {"token ids": self._defect() if any(own.departure for own in self._sent) else self._pass()}
        refused = [own.exchange for own in self._sent if own.exchange.refusal and own.exchange.row is not None]
        if refused := [own for own in refused if own.prompt.is_conversation]:
            rows = listing([own.row for own in refused])
            why = say("The engine refused conversations (rows, from 0: {}): {}", rows, refused[0].refusal)
            found["conversations"] = unjudged(Sentence(), why)
        elif reason := why_unavailable(self.capture, "conversations"):
            found["conversations"] = unjudged(Sentence(), say("They could not be sent as chats: {}", reason))
        return found

    @property
    def warnings(self) -> list[Sentence]:
        """About transformers, where the engine is not at fault."""
        differing = [own for own in self._sent if own.by_class != own.by_file]
        if not differing or any(own.departure is Departure.TOKENIZER_CLASS for own in differing):
            return []
        facts = tokenizer_facts(self.reference)
        start = say(
            "transformers' {} gives other token ids than the model's tokenizer.json for {}.",
            code(facts["class"]),
            _amounts(differing),
        )
        if field := facts["overridden_by"]:
            return [
                say("{} {} in tokenizer_config.json may ask for that, so either counts as right.", start, code(field))
            ]
        return [say("{} That is a fault of transformers, and the engine is held to the file. {}", start, USE_THE_FILE)]

    def _pass(self) -> Finding:
        compared = [own for own in self._sent if own.has_ids]
        counted = [own for own in self._sent if isinstance(own.exchange.ids, int)]
        sentences = []
        if compared:
            sentences.append(say("The model gets the token ids that its own files give for {}.", _amounts(compared)))
        if covered := _features(compared):
            sentences.append(say("That covers {}.", _named(covered)))
        if counted:
            sentences.append(
                say("The server tells only the number of token ids for {}, and that is right.", _amounts(counted))
            )
        metrics = {"covered": covered}
        summary = paragraph(*sentences, *self._gaps()) or say("The server tells no token ids.")
        return Finding(Sentence(), "identical" if compared else "not-run", summary, metrics=metrics)

    def _gaps(self) -> list[Sentence]:
        found = []
        for kind in ("plain", "chat"):
            if reason := why_unavailable(self.capture, kind):
                found.append(say("Not checked for {} prompts: {}", Public(kind), reason))
        refused = [own.exchange for own in self._sent if own.exchange.refusal]
        if probes := [own for own in refused if own.probe]:
            names = _named([own.probe for own in probes])
            found.append(say("Not covered, since the engine refused the probe: {}. {}", names, probes[0].refusal))
        if plain := [own for own in refused if not own.probe and not own.prompt.is_conversation]:
            found.append(say("The engine refused {}: {}", count(len(plain), "plain prompt"), plain[0].refusal))
        if reason := why_unavailable(self.capture, "probes"):
            found.append(reason)
        return found

    def _defect(self) -> Finding:
        differing = [own for own in self._sent if own.departure]
        cases = sorted(smallest_of_each(self._all).items(), key=lambda case: case[0].value)
        kind, first = cases[0]
        summary = say(
            "The model gets other token ids than its own files give, for {}.",
            _shares(differing, [own for own in self._sent if own.exchange.ids is not None]),
        )
        shown = {"text": first.prompt.text} if not first.prompt.is_conversation else {}
        metrics: dict[str, Any] = {
            "row": next((own.exchange.row for own in differing if own.exchange.row is not None), None),
            "chat": first.prompt.is_conversation,
            "smallest_prompt": (Public if is_ours(first.prompt) else UserText)(_spelt(first.prompt)),
            "expected_from": "tokenizer.json" if first.by_class != first.by_file else "transformers",
        }
        if first.has_ids:
            metrics["diff"] = PromptDiff(first).lines
        if shown:
            ids = {"reference_ids": first.expected, "engine_ids": first.ids if first.has_ids else None}
            metrics["smallest_input"] = shown | ids
        if kind in (Departure.TEMPLATE, Departure.COUNT):
            summary = paragraph(summary, self._what_it_takes(kind, first))
        causes = merged(self._cause(*case) for case in cases)
        return Finding(Sentence(), "defect", paragraph(summary, *self._gaps()), "tokenizer", metrics, causes)

    def _what_it_takes(self, kind: Departure, smallest: JudgedExchange) -> Sentence:
        """What the smallest case has, and no right conversation."""
        chats = [own for own in self._sent if own.prompt.is_conversation and own.exchange.ids is not None]
        right = [own for own in chats if own.departure is not kind]
        if len(right) == len(chats):
            return Sentence()
        if not right:
            return say("Every conversation is affected.")
        only, left = [], [own for own in chats if own.departure is kind]
        spared = [name for name in _features(right) if all(name in features_of(own.prompt) for own in right)]
        if 2 * len(right) < len(left) and (spared := [name for name in spared if name not in _features(left)]):
            return say("Every conversation is affected, but for those with {}.", Public(spared[0]))
        for name in _features([smallest]):
            if name not in _features(right) and name in _features(left):
                only.append(name)
                left = [own for own in left if name not in features_of(own.prompt)]
        if not only:
            return Sentence()
        affected = say("Every conversation with {} is affected.", say(", or with ").join(map(Public, only)))
        others = say("{} too, perhaps for another reason.", count(len(left), "other one is", "other ones are"))
        return paragraph(affected, others if left else None)

    def _cause(self, kind: Departure, case: JudgedExchange) -> Cause:
        if kind is Departure.COUNT:
            told, wanted = count(case.exchange.ids, "token"), len(case.expected)  # type: ignore[arg-type]
            detail = say("The server tells no ids. For the smallest case it counts {}, and not {:,}.", told, wanted)
            return cause("chat-template" if case.prompt.is_conversation else "special-tokens", "suspected", detail)
        if kind is Departure.TEMPLATE:
            kind = self._told_from_the_tokenizer(case)
        if kind is Departure.TOKENIZER_CLASS:
            detail = say(
                "transformers is at fault, and not the engine's own code: its {} departs from the model's"
                " tokenizer.json, and the engine makes the very ids of that class.",
                code(tokenizer_facts(self.reference)["class"]),
            )
            return cause("text-normalization", "confirmed", detail, USE_THE_FILE)
        if kind is Departure.SPECIAL_TOKENS:
            change = special_token_change(case.expected, case.ids, special_tokens(self.reference))
            return cause("special-tokens", "confirmed", say("The engine {}.", change))
        if kind is Departure.SPLITTING:
            detail = say("The text is the same, so no template is at fault: the tokenizer splits it into other tokens.")
            return cause("text-normalization", "confirmed", detail, SAME_TOKENIZER)
        change = PromptDiff(case).first_change
        if kind is Departure.CLEANING:
            return cause("text-normalization", "confirmed", say("The engine's tokenizer {}.", change))
        return cause("chat-template", "confirmed", paragraph(say("The engine's template {}.", change), self._as_if()))

    def _told_from_the_tokenizer(self, case: JudgedExchange) -> Departure:
        """If the rightly rendered text gets the same wrong ids as a plain prompt, the template is not at fault."""
        rendered = (own for own in self._all if own.exchange.probe == RENDERED and own.prompt.text == case.texts[0])
        as_text, added = next((own.exchange.ids for own in rendered), None), self.reference.facts["special_tokens"]
        if as_text == [*added["lead"], *case.ids, *added["trail"]]:
            return Departure.CLEANING
        return Departure.SPECIAL_TOKENS if as_text == case.ids else Departure.TEMPLATE

    def _as_if(self) -> Sentence:
        """A change of the conversations under which the model's own template gives all of the engine's ids."""
        chats = [own for own in self._all if own.prompt.is_conversation and own.has_ids]
        for words, change in CHANGES.items():
            changed = [Exchange(Input.of(change(own.prompt.request)), own.ids) for own in chats]
            if all(
                own.texts and own.departure is not Departure.TEMPLATE
                for own in judged(self.capture, self.reference, changed)
            ):
                return say("That is what the model's own template gives {}.", words)
        return Sentence()


def _spelt(prompt: Input) -> str:
    return json.dumps(prompt.to_json(), ensure_ascii=False)


def token_ids_between(one: LogprobCapture, other: LogprobCapture, reference: Reference) -> Finding | None:
    """None if the two sides have tokenized no prompt in common."""
    theirs = {own.prompt: own.ids for own in other.exchanges if own.ids is not None}
    sent = (own for own in one.exchanges if own.probe not in (SMALLEST, RENDERED))
    shared = [own for own in sent if own.ids is not None and own.prompt in theirs]
    differing_chats = [own for own in shared if own.prompt.is_conversation and own.ids != theirs[own.prompt]]
    if reference.runs and differing_chats:
        may_differ = [
            own.prompt
            for own in judged(one, reference, differing_chats)
            if own.has_ids and own.ids in own.right and theirs[own.prompt] in own.right
        ]
    else:
        may_differ = [own.prompt for own in differing_chats if has_several_readings(own.prompt)]
    pairs = [(own.ids or 0, theirs[own.prompt]) for own in shared if own.prompt not in may_differ]
    if not pairs:
        return None
    total, are_ids = count(len(pairs), "prompt"), [all(isinstance(ids, list) for ids in pair) for pair in pairs]
    lengths = [{ids if isinstance(ids, int) else len(ids) for ids in pair} for pair in pairs]
    if differing := sum(len(own) > 1 or (known and a != b) for (a, b), own, known in zip(pairs, lengths, are_ids)):
        summary = say("The two sides split {} of {} into different tokens.", differing, total)
        return Finding(Sentence(), "defect", summary, "tokenizer")
    if not all(are_ids):
        summary = say("Only the numbers of tokens could be compared, and they agree for {}.", total)
        return Finding(Sentence(), "not-run", summary)
    summary = say("Both sides give the same token ids for {}.", total)
    if may_differ:
        others = count(len(may_differ), "further conversation")
        summary = say("{} They differ on {}, which can be rendered in several right ways.", summary, others)
    return Finding(Sentence(), "identical", summary)
