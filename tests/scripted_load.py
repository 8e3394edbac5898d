"""A scripted OpenAI server on loopback, with known delays and faults."""

import asyncio
import base64
import contextlib
import functools
import json
import threading
import zlib

import numpy as np
from aiohttp import web


@functools.lru_cache(4096)
def vector_of(text, width=384):
    values = np.random.default_rng(zlib.crc32(text.encode())).normal(size=width)
    return (values / np.linalg.norm(values)).astype(np.float32)


class Script:
    def __init__(self, fault="", first=0.0, gap=0.0, after=0):
        """`fault` sets in after `after` requests. `first` and `gap` are seconds before the first and later tokens."""
        self.fault, self.first, self.gap, self.after = fault, first, gap, after
        self.busy, self.seen, self.paths, self.headers = [], [], set(), {}

    async def handle(self, request):
        body = await request.json()
        self.seen.append(body)
        number = len(self.seen)
        self.paths.add(request.path)
        self.headers = request.headers
        fault = self.fault if number > self.after else ""
        mine = body.get("input") or body.get("prompt") or body["messages"][0]["content"]
        self.busy.append(mine)
        try:
            await asyncio.sleep(3600 if fault == "hang" else self.first)
            others = [item for item in self.busy if item is not mine]
            if fault in ("429", "503") and number % 4 == 0:
                return web.Response(status=int(fault), text=f"busy {request.headers.get('Authorization', '')}")
            if fault == "401":
                return web.Response(status=401, text="Unauthorized")
            if fault == "nan":
                return web.json_response({"error": "Out of range float values are not JSON compliant: nan"}, status=400)
            if fault == "garbage":
                return web.Response(text="<html>")
            if request.path.endswith("embeddings"):
                return self.embeddings(body, fault, bool(others))
            prompt = others[0] if fault == "swap" and others else mine
            return await self.generate(request, body, prompt, fault, bool(others))
        finally:
            self.busy.remove(mine)

    def embeddings(self, body, fault, crowded):
        vectors = np.array([vector_of(text) for text in body["input"]])
        noise = {"rounding": 3e-3, "slight drift": 0.04, "drift": 0.3}.get(fault, 0) * crowded
        vectors = vectors + noise * vector_of(str(len(self.seen)))
        vectors = vectors[::-1] if fault == "swap" and crowded else vectors * (fault != "zeros")
        encode = (lambda v: base64.b64encode(v.tobytes()).decode()) if fault == "base64" else np.ndarray.tolist
        data = [{"index": index, "embedding": encode(vector)} for index, vector in enumerate(vectors)]
        changed = {
            "empty": [],
            "reversed": data[::-1],
            "one index": [{**item, "index": 0} for item in data],
            "null": [{**item, "embedding": [None] * 384} for item in data],
            "narrow": [{**item, "embedding": item["embedding"][:9]} for item in data],
        }
        tokens = sum(len(text.split()) for text in body["input"])
        return web.json_response({"data": changed.get(fault, data), "usage": {"prompt_tokens": tokens}})

    async def generate(self, request, body, prompt, fault, crowded):
        chat, wanted, seed = "messages" in body, body["max_tokens"], zlib.crc32(prompt.encode())
        if fault == "default penalty" and body.get("repetition_penalty") != 1:
            fault = "fork"  # tied after the penalty, and far apart in the logprobs
        choices, wanted = [], 2 if fault == "stops" else wanted
        for step in range(wanted):
            best, second = f" a{(seed + step) % 9973}", f" b{step}"
            top = {
                best: -1.1 if fault == "slight drift" and crowded else -0.7,
                second: -0.71 if fault == "near tie" else -6.0,
            }
            token = second if fault in ("near tie", "fork") and crowded and step == 2 else best
            listed = [{"token": name, "logprob": value} for name, value in top.items()]
            logprobs = {"content": [{"token": token, "logprob": top[token], "top_logprobs": listed}]}
            logprobs = logprobs if chat else {"tokens": [token], "token_logprobs": [top[token]], "top_logprobs": [top]}
            said = {"delta": {"content": token}} if chat else {"text": token}
            asked = body.get("logprobs") and fault != "no logprobs"
            choices.append({**said, "logprobs": logprobs if asked else None})
        choices[-1]["finish_reason"] = "stop" if fault == "stops" else "length"
        usage = {"prompt_tokens": len(prompt.split()), "completion_tokens": wanted}
        if fault.startswith("hides"):  # all but the last four tokens, or all
            choices = [{"delta": {}, "finish_reason": "length"}] if fault == "hides all" else choices[-4:]
            counts = {"hides reasoning": wanted - 4, "hides all": wanted - 1, "hides the answer": 0}
            usage["completion_tokens_details"] = {"reasoning_tokens": counts[fault]} if fault in counts else None
        if not body["stream"]:
            text = "".join(choice["delta"]["content"] if chat else choice["text"] for choice in choices)
            text = "" if fault == "empty text" else text
            said = {"message": {"content": text}} if chat else {"text": text}
            return web.json_response({"choices": [{**said, "finish_reason": "length"}], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(event):
            await response.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

        if chat:
            await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for step, choice in enumerate(choices[:2] if fault.startswith("cut") else choices):
            await asyncio.sleep(self.gap if step or chat else 0)
            await send({"choices": [choice]})
        if not fault.startswith("cut"):
            await send({"choices": [], "usage": usage})
        if fault != "cut":
            await response.write(b"data: [DONE]\n\n")
        return response


@contextlib.contextmanager
def serving(script):
    loop = asyncio.new_event_loop()
    app = web.Application()
    app.router.add_post("/{path:.*}", script.handle)
    runner = web.AppRunner(app, shutdown_timeout=0.01)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    script.stop = functools.cache(lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result())
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        script.stop()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
