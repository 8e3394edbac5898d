"""An OpenAI-compatible server on loopback that answers at once. Prints its URL, and ends when its input closes."""

from __future__ import annotations

import asyncio
import functools
import sys
import zlib

import numpy as np
import orjson
import uvloop
from aiohttp import web

ANSWERS = 251  # an input's checksum picks one
VECTORS = [orjson.dumps(row.tolist()) for row in np.random.default_rng(0).normal(size=(ANSWERS, 384)).astype("f")]


async def embeddings(request: web.Request) -> web.Response:
    texts = orjson.loads(await request.read())["input"]
    rows = [
        b'{"index":%d,"embedding":%s}' % (index, VECTORS[zlib.crc32(text.encode()) % ANSWERS])
        for index, text in enumerate([texts] if isinstance(texts, str) else texts)
    ]
    return web.Response(
        body=b'{"data":[%s],"usage":{"prompt_tokens":200}}' % b",".join(rows), content_type="application/json"
    )


@functools.cache
def events(answer: int, tokens: int, with_logprobs: bool) -> list[bytes]:
    head = {"id": "cmpl-0123456789abcdef", "object": "text_completion", "created": 0, "model": "m"}
    chunks = []
    for step in range(tokens):
        text = f" w{answer + step}"
        top = {text: -0.1, **{f" x{rank}": -3.0 - rank for rank in range(4)}}
        logprobs = {"tokens": [text], "token_logprobs": [-0.1], "top_logprobs": [top]} if with_logprobs else None
        choice = {
            "index": 0,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": "length" if step == tokens - 1 else None,
        }
        chunks.append({**head, "choices": [choice]})
    chunks.append({**head, "choices": [], "usage": {"prompt_tokens": 200, "completion_tokens": tokens}})
    return [*(b"data: %s\n\n" % orjson.dumps(chunk) for chunk in chunks), b"data: [DONE]\n\n"]


async def completions(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in events(zlib.crc32(body["prompt"].encode()) % ANSWERS, body["max_tokens"], bool(body.get("logprobs"))):
        await response.write(event)
    return response


async def main() -> None:
    app = web.Application()
    app.add_routes([web.post("/v1/embeddings", embeddings), web.post("/v1/completions", completions)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=8192).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(main())
