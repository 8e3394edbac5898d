"""32 conversations against 32 plain prompts of that length, on one vLLM server: python benchmarks/chat_speed.py"""

import os
import tempfile
import time
from pathlib import Path

import transformers

import numdrift as nd
from numdrift.engines.local import served
from numdrift.engines.spec import parse_spec
from numdrift.records.files import bundled

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32
ROLES = ("user", "assistant", "user")


def main(folder: Path) -> None:
    os.environ["NUMDRIFT_CACHE"] = str(folder)
    texts = [text for text in nd.read_texts(bundled("data") / "texts.jsonl") if 20 < len(text) < 200]
    lab, tokenizer = nd.Lab(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [
        [{"role": role, "content": f"{row}. {texts[(row + at) % len(texts)]}"} for at, role in enumerate(ROLES)]
        for row in range(ROWS)
    ]
    lengths = [len(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats]
    words = tokenizer(" ".join(texts * 9), verbose=False).input_ids
    plain = [tokenizer.decode(words[7 * row :][:length]) for row, length in enumerate(lengths)]
    with served(parse_spec("vllm:dtype=bfloat16"), lab.model, folder) as server:
        engine, seconds = f"openai:url={server['url']},dtype=bfloat16", {}
        lab.reference.facts  # noqa: B018 - its start counts for neither
        for name, prompts in {"conversations": chats, "plain prompts": plain}.items():
            start = time.monotonic()
            verdict = lab.compare(lab.capture(engine, prompts)).verdict
            seconds[name] = time.monotonic() - start
            print(f"{ROWS} {name} of {sum(lengths) // ROWS} tokens: {verdict} in {seconds[name]:.0f} s")
    print(f"ratio {seconds['conversations'] / seconds['plain prompts']:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
