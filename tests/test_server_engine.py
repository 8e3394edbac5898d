import base64
import json
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
from servers import free_port, reply_of, scripted

from numdrift import InputError
from numdrift.engines import connection, server
from numdrift.engines.replies import parse_logprobs
from numdrift.engines.spec import parse_spec
from numdrift.load.replies import Failure, read_completion, read_embeddings
from numdrift.protocol.inputs import as_inputs
from numdrift.protocol.recipe import ModelSource
from numdrift.records.errors import EngineError

TEXTS = ["a", "bb", "ccc"]
EXPECTED = [[1, 0.5], [2, 0.5], [3, 0.5]]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0.001)


def embed(url, **options):
    reference = SimpleNamespace(model=SimpleNamespace(source=ModelSource("org/model")))
    return server.ServerEngine(parse_spec({"kind": "openai", "url": url, **options}), reference, None, False).embed(
        as_inputs(TEXTS)
    )


def lengths(request):
    return reply_of([[len(text), 0.5] for text in request["input"]])


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/embeddings"])
def test_batches_reach_the_endpoint(ending):
    with scripted(lengths) as (url, seen):
        assert embed(url + ending, batch_size=2).vectors.tolist() == EXPECTED
    assert [(r["path"], r["model"], r["input"], r["authorization"]) for r in seen] == [
        ("/v1/embeddings", "org/model", batch, None) for batch in (TEXTS[:2], TEXTS[2:])
    ]


def test_rows_are_placed_by_index_and_may_be_base64():
    rows = [base64.b64encode(np.array(row, "<f4").tobytes()).decode() for row in EXPECTED]
    with scripted(lambda _: {"data": reply_of(rows)["data"][::-1]}) as (url, _):
        assert embed(url).vectors.tolist() == EXPECTED


def test_busy_servers_are_retried_a_bounded_number_of_times():
    statuses = [429, 503]
    with scripted(lambda r: (statuses.pop(), "", {"Retry-After": "0"}) if statuses else lengths(r)) as (url, _):
        assert embed(url).vectors.tolist() == EXPECTED
    with (
        scripted(lambda _: (500, "down", {})) as (url, seen),
        pytest.raises(EngineError, match="each of 3 tries: down"),
    ):
        embed(url, retries=2)
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((404, "no such model", {}), "served_model"),
        ({"data": []}, "no vectors"),
        (reply_of([[1, 2]]), "1 vector for 3 texts"),
        ({"data": [{"index": 0, "embedding": [1]}] * 3}, "once each"),
        (reply_of([[1], [1, 2], [1]]), "differ in width"),
        ("<html>", "not JSON"),
        ([1, 2], "no `data` list"),
    ],
)
def test_bad_replies_are_named_and_not_retried(reply, message):
    with scripted(lambda _: reply) as (url, seen), pytest.raises(EngineError, match=message):
        embed(url)
    assert len(seen) == 1


def test_a_silent_or_absent_server():
    with scripted(lambda _: time.sleep(0.5) or {}) as (url, _), pytest.raises(EngineError, match="did not answer"):
        embed(url, timeout=0.05)
    with pytest.raises(EngineError, match=r"cannot talk to the server \(Connection refused\)"):
        embed(f"http://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("status", [200, 503])
def test_a_reply_that_trickles_ends_at_the_deadline(status):
    def trickle():
        for _ in range(500):
            time.sleep(0.01)
            yield " "

    start = time.monotonic()
    with scripted(lambda _: (status, trickle(), {})) as (url, seen), pytest.raises(EngineError, match="did not answer"):
        embed(url, timeout=0.3)
    assert len(seen) == 1 and time.monotonic() - start < 4


@pytest.mark.parametrize("header", ["86400", "soon", "Fri, 31 Dec 2100 23:59:59 GMT"])
def test_a_server_cannot_ask_for_a_long_wait(header, monkeypatch):
    monkeypatch.setattr(connection, "LONGEST_WAIT", 0.01)
    statuses = [429]
    with scripted(lambda r: (statuses.pop(), "", {"Retry-After": header}) if statuses else lengths(r)) as (url, _):
        assert embed(url).vectors.tolist() == EXPECTED


def test_nan_is_data_for_the_engine_and_a_failure_under_load():
    reply = reply_of([[1, math.nan], [None, math.inf], [3, 0.5]])
    with scripted(lambda _: reply) as (url, _):
        np.testing.assert_array_equal(embed(url).vectors, [[1, np.nan], [np.nan, np.inf], [3, 0.5]])
    with pytest.raises(Failure, match="NaN"):
        read_embeddings(json.dumps(reply).encode(), 3)


@pytest.mark.parametrize("value", [None, math.nan])
def test_both_formats_of_logprobs_read_alike(value):
    completion = {"tokens": ["a"], "token_logprobs": [value], "top_logprobs": [{"b": -1.0, "c": None}]}
    top = [{"token": "b", "id": 2, "logprob": -1.0}, {"token": "c", "id": 3, "logprob": None}]
    chat = {"content": [{"token": "a", "id": 1, "logprob": value, "top_logprobs": top}]}
    for logprobs in (completion, chat):
        choice = {"text": "a", "token_ids": [1], "logprobs": logprobs}
        (read,) = parse_logprobs(choice)
        assert (read.token, read.top) == ("a", {"b": -1.0}) and math.isnan(read.logprob)
        assert parse_logprobs(choice, by_id=True)[0].token == 1
        with pytest.raises(Failure) as failure:
            read_completion(json.dumps({"choices": [choice]}).encode(), 0.0)
        assert failure.value.kind == "NaN logprobs"


def test_neither_a_redirect_nor_a_proxy_is_followed(monkeypatch):
    with scripted(lengths) as (elsewhere, strayed), scripted(lambda _: (307, "", {"Location": elsewhere})) as (url, _):
        monkeypatch.setenv("http_proxy", elsewhere)
        with pytest.raises(EngineError, match="Redirects are not followed"):
            embed(url)
    assert strayed == []


def test_the_key_is_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-hunter2")
    with scripted(lambda _: (401, "bad key sk-hunter2", {})) as (url, seen), pytest.raises(EngineError) as refusal:
        embed(url, api_key_env="MY_KEY")
    assert seen[0]["authorization"] == "Bearer sk-hunter2" and "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "keys",
    [
        "url=http://me:hunter2@127.0.0.1",
        "url=http://127.0.0.1/?api-key=hunter2",
        "api_key=hunter2",
        "api_key_env=sk-hunter2",
    ],
)
def test_a_key_in_a_spec_is_refused(keys):
    with pytest.raises(InputError, match="api_key_env") as refusal:
        parse_spec(f"openai:{keys}")
    assert "hunter2" not in str(refusal.value)
