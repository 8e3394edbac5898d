"""Which figures show text of the user's, and so stay out of what is shared."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numdrift.records.public_names import given_prompts, is_plain_prompt, prompt_of
from numdrift.records.results import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PROMPT_END = 8  # characters; labels cut a long prompt short
SPELL_TOKENS = ("figures/layer_trace-tokens.png",)  # a prompt is there in pieces


def shows_a_prompt(result: Result, path: str, figure: Figure) -> bool:
    """One that the user wrote, or that came with a capture."""
    from matplotlib.text import Text

    subjects = [finding.subject for finding in result.findings]
    subjects += [side["subject"] for finding in result.findings for side in finding.metrics.get("sides", [])]
    if not all(is_plain_prompt(prompt_of(subject)) for subject in subjects):
        return True  # any label may hold any part of it
    used = [engine.get("settings", {}).get("prompt") or "" for engine in result.environment["engines"].values()]
    used = [prompt for prompt in used if prompt != result.known_inputs().prompt and not is_plain_prompt(prompt)]
    prompts = [prompt.strip() for prompt in given_prompts(result.parameters) + used]
    parts = [part for p in prompts for part in (p[:PROMPT_END], p[-PROMPT_END:], f'"{p.split()[0][:PROMPT_END]}')]
    written = " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())
    return any(path in SPELL_TOKENS or part in written for part in parts)
