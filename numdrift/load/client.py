"""Send one request and time it. Nothing is retried, no redirect is followed, and no proxy is used."""

from __future__ import annotations

import errno
from time import perf_counter
from typing import Any

import aiohttp

from numdrift.engines.replies import MALFORMED, BadReply
from numdrift.load import replies
from numdrift.load.plan import LoadPlan
from numdrift.load.replies import Failure, Reply
from numdrift.load.workload import Request, payload
from numdrift.records.sentences import Public, say

REFUSED = "connection refused"
TIMED_OUT = "time-out"
LOST = "connection lost"
CLIENT_OUT_OF_SOCKETS = "client out of sockets"
MOST_BYTES = 2**30


class Client:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan, self.last_heard = plan, perf_counter()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),  # uvicorn hangs up after 5 s
            timeout=aiohttp.ClientTimeout(total=plan.timeout, ceil_threshold=1e9),
            headers={"Content-Type": "application/json", **plan.headers},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def ask(self, request: Request, further: dict[str, Any]) -> tuple[Reply, float, float]:
        """The reply, when the request was sent, and when the reply ended. Raises Failure."""
        plan, body, reply = self.plan, payload(self.plan, request, further), Reply()
        start = perf_counter()
        try:
            async with self.session.post(plan.url, data=body, allow_redirects=False) as response:
                self.last_heard = perf_counter()
                if response.status != 200:
                    raise replies.server_error(response.status, (await response.read())[:2000].decode(errors="replace"))
                streamed = plan.generates and plan.stream and response.content_type != "application/json"
                if streamed:
                    await self._stream(response, reply)
                else:
                    content = await response.read()
            end = self.last_heard = perf_counter()
            if not plan.generates:
                read = replies.read_rankings if plan.ranks else replies.read_embeddings
                return read(content, len(request.texts)), start, end
            if not streamed:
                reply = replies.read_completion(content, end)
            fields = {"max_tokens": request.output_tokens, **plan.extra, **further}
            ignores_eos = bool(fields.get("ignore_eos")) and not fields.get("stop")
            wanted_tokens = fields.get("max_completion_tokens", fields["max_tokens"])
            replies.check_complete(reply, wanted_tokens, ignores_eos, streamed)
            return reply, start, reply.times[-1] if reply.times else end
        except TimeoutError:
            raise Failure(TIMED_OUT, say("no whole reply in {:g} s", plan.timeout)) from None
        except aiohttp.ClientConnectorError as error:
            is_our_fault = error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL)
            kind = CLIENT_OUT_OF_SOCKETS if is_our_fault else REFUSED
            raise Failure(kind, str(error.strerror or type(error).__name__)) from None
        except aiohttp.ClientError as error:
            raise Failure("stream cut short" if reply.pieces else LOST, Public(type(error).__name__)) from None
        except BadReply as error:
            raise Failure(error.kind, str(error)) from None
        except MALFORMED as error:
            raise Failure("malformed reply", f"{type(error).__name__}: {error}") from None

    async def _stream(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        rest, total, read = b"", 0, response.content.readany
        while chunk := await read():
            now = self.last_heard = perf_counter()
            block, _, rest = (rest + chunk).rpartition(b"\n")
            replies.take_lines(reply, block, now)
            if (total := total + len(chunk)) > MOST_BYTES:
                raise Failure("malformed reply", say("the stream does not end"))
        if rest.endswith(b"[DONE]"):
            reply.done = True
