"""Synthetic text of an exact number of tokens, and chat templates, from a model's tokenizer files alone."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numdrift.records.errors import InputError
from numdrift.records.files import user_path

MOST_WORDS = 8000
# One token each in the usual vocabularies.
PLAIN_WORDS = (
    "the of and to in is was for on that with as by at from it an be this are or his her not but all one two new time"
    " year day way man world life hand part place case week point work water house night road city light"
)


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]  # each is one token after a space
    lead: str = ""  # goes before the first word, to make that one token too
    special: int = 0  # tokens that the tokenizer adds
    exact: bool = False


def _find(model: str, name: str) -> Path | None:
    folder = user_path(model)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        cached = try_to_load_from_cache(model, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, name, etag_timeout=5))
    except Exception:  # a served name need not be on the Hub, and the Hub may be unreachable
        return None


def read_vocabulary(model: str) -> Vocabulary:
    if file := _find(model, "tokenizer.json"):
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"The tokenizer.json of {model} cannot be read ({error}). Download it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()

        def length(text: str) -> int:
            return len(tokenizer.encode(text, add_special_tokens=False).ids)

        spelt = (tokenizer.id_to_token(token) or "" for token in range(min(tokenizer.get_vocab_size(), 4 * MOST_WORDS)))
        found = dict.fromkeys(match[1] for text in spelt if (match := re.fullmatch("[Ġ▁]?([a-z]{3,})", text)))
        lead = "" if length(" the") > 1 else " "
        words = [word for word in list(found)[:MOST_WORDS] if length(f"{lead}{word} {word}") == 2]
        if words:
            return Vocabulary(words, lead, tokenizer.num_special_tokens_to_add(False), exact=True)
    return Vocabulary(PLAIN_WORDS.split())


def in_chat_template(model: str, texts: list[str]) -> list[str] | None:
    """Each text as a user's turn; None if the model has no template."""
    from datetime import datetime

    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    config_file, template_file = (_find(model, name) for name in ("tokenizer_config.json", "chat_template.jinja"))
    try:
        config: dict[str, Any] = json.loads(config_file.read_bytes()) if config_file else {}
        source = template_file.read_text("utf-8") if template_file else config.get("chat_template")
        if not isinstance(source, str):
            return None
        engine = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        names = {k: v["content"] if isinstance(v, dict) else v for k, v in config.items() if k.endswith("_token")}
        template = engine.from_string(source, {**names, "strftime_now": datetime.now().strftime})
        return [template.render(messages=[{"role": "user", "content": t}], add_generation_prompt=True) for t in texts]
    except (ValueError, jinja2.TemplateError) as error:
        raise InputError(
            f"The chat template of {model} cannot be applied ({error}). Add --skip-chat-template."
        ) from None
