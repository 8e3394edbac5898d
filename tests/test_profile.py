import json
import signal
import subprocess
import sys
import threading
import time

import pytest
from scripted_load import Script, serving
from servers import free_port, scripted

from numdrift import experiments
from numdrift.cli import main
from numdrift.load.replies import Reply, check_complete, take_events, take_lines
from numdrift.load.summary import WRONG_IN_WORDS

EMBED = ["--endpoint-type", "embeddings", "-b", "3", "--concurrency", "4", "--request-count", "40"]
GENERATE = ["--num-prompts", "24", "--max-concurrency", "4", "--random-input-len", "9", "--random-output-len", "6"]
CHAT = [*GENERATE, "--backend", "openai-chat"]


@pytest.fixture
def profile(tmp_path):
    def run(script, *flags):
        with serving(script) as url:
            saving = ["--save-result", "--result-dir", str(tmp_path), "--result-filename", "r.json"]
            status = main(["profile", "-m", str(tmp_path), "--url", url, "--check", *saving, *flags])
        return status, json.loads((tmp_path / "r.json").read_text())

    return run


@pytest.mark.parametrize(
    ("fault", "flags", "verdict"),
    [
        ("", EMBED, "identical"),
        ("reversed", EMBED, "identical"),
        ("base64", EMBED, "identical"),
        ("rounding", [*EMBED, "--dtype", "float16"], "rounding"),
        ("", GENERATE, "identical"),
        ("", CHAT, "identical"),
        ("", [*GENERATE, "--no-stream"], "identical"),
        ("", [*CHAT, "--no-stream"], "identical"),
        ("no logprobs", GENERATE, "identical"),
        ("near tie", GENERATE, "rounding"),
        ("near tie", CHAT, "rounding"),
    ],
)
def test_healthy_servers_are_not_blamed(profile, fault, flags, verdict):
    status, result = profile(Script(fault, first=0.004), *flags)
    assert (status, result["verdict"], result["wrong_values"], result["failed"]) == (0, verdict, 0, 0)
    assert result["checked_requests"] >= 6


@pytest.mark.parametrize(
    ("fault", "flags", "kind"),
    [
        ("swap", EMBED, "another input's answer"),
        ("drift", EMBED, "far from the idle answer"),
        ("rounding", [*EMBED, "--tolerance", "1e-3"], "far from the idle answer"),
        ("zeros", EMBED, "zero vector"),
        ("swap", GENERATE, "far from the idle answer"),
        ("fork", CHAT, "far from the idle answer"),
    ],
)
def test_well_formed_wrong_answers(profile, fault, flags, kind):
    status, result = profile(Script(fault, first=0.01), *flags)
    assert status == 1 and result["failed"] == 0 and result["wrong_values"] >= result["wrong_by_kind"][kind] > 0
    assert WRONG_IN_WORDS[kind] in result["summary"]


@pytest.mark.parametrize(
    ("fault", "after", "flags", "kind"),
    [
        ("empty", 0, EMBED, "wrong row count"),
        ("one index", 0, EMBED, "bad indices"),
        ("null", 0, EMBED, "non-finite value"),
        ("narrow", 25, EMBED, "wrong width"),
        ("garbage", 0, EMBED, "malformed reply"),
        ("cut", 0, GENERATE, "stream cut short"),
        ("cut, then done", 0, CHAT, "stream cut short"),
        ("nan", 0, GENERATE, "NaN logprobs"),
    ],
)
def test_broken_replies_are_counted_by_kind(profile, fault, after, flags, kind):
    status, result = profile(Script(fault, after=after), *flags)
    assert (status, result["completed"], result["failures_by_kind"]) == (1, 0, {kind: result["num_prompts"]})


@pytest.mark.parametrize(("fault", "kind"), [("429", "HTTP 429"), ("503", "HTTP 5xx")])
def test_refusals_are_not_retried_and_keys_not_saved(profile, fault, kind, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    script = Script(fault)
    status, result = profile(script, *EMBED, "--api-key-env", "OPENAI_API_KEY")
    assert (status, result["completed"], result["failures_by_kind"]) == (2, 30, {kind: 10})
    assert script.headers["Authorization"] == "Bearer sk-very-secret" and "secret" not in json.dumps(result)


def test_only_a_key_that_was_named_is_sent_and_a_refusal_says_how(profile, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    script = Script("401")
    status, result = profile(script, *EMBED)
    assert "Authorization" not in script.headers
    assert (status, result["verdict"]) == (2, "not-run") and "`--api-key-env`" in result["summary"]


def test_the_public_form_counts_the_failures_and_leaves_out_what_the_server_said(tmp_path):
    settings = {"endpoint": "embeddings", "concurrency": [2], "batch_sizes": [1]}
    with serving(Script("503")) as url:
        (run,) = experiments.load_server(f"openai:url={url}", str(tmp_path), settings=settings)
    summary = run.finding.summary
    assert "busy" in summary and "busy" not in summary.public() and "requests failed. HTTP 5xx" in summary.public()
    assert run.notes and not any(str(tmp_path) in note.public() for note in run.notes)


@pytest.mark.parametrize(
    ("fault", "flags", "verdicts"),
    [
        ("rounding", EMBED, {"": "inconclusive", "bfloat16": "rounding"}),
        ("slight drift", EMBED, {"": "inconclusive", "float32": "defect", "bfloat16": "rounding"}),
        ("slight drift", GENERATE, {"": "inconclusive", "float32": "defect", "bfloat16": "rounding"}),
    ],
)
def test_without_a_dtype_only_what_any_dtype_allows_is_rounding(profile, fault, flags, verdicts):
    for dtype, verdict in verdicts.items():
        _, result = profile(Script(fault, first=0.004), *flags, *(["--dtype", dtype] if dtype else []))
        assert result["verdict"] == verdict and ("`--dtype`" in result["summary"]) == (not dtype)


def test_a_penalty_that_the_model_ships_is_no_defect(profile):
    assert profile(Script("default penalty", first=0.004), *GENERATE)[1]["verdict"] == "identical"


def test_replies_of_which_only_the_token_count_is_known_are_not_identical(profile):
    _, result = profile(Script("empty text", after=7), *GENERATE, "--no-stream")
    assert (result["verdict"], result["failed"]) == ("inconclusive", 0)


def test_every_query_of_a_file_of_pairs_is_sent(tmp_path, capsys):
    def answer(request):
        return [{"index": n, "score": len(request["query"] + text)} for n, text in enumerate(request["texts"])]

    pairs = [{"query": "why " * n, "document": "because " * n} for n in range(1, 6)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    flags = ["--endpoint-type", "rankings", "--input-file", str(tmp_path / "pairs.jsonl"), "--request-count", "12"]
    with scripted(answer) as (url, seen):
        assert main(["profile", "-m", "m", "--url", url, "--check", *flags]) == 0
    assert {request["query"] for request in seen} == {pair["query"] for pair in pairs}


@pytest.mark.parametrize(("backend", "ttft"), [("vllm", 100), ("openai-chat", 130)])
def test_known_delays_give_the_right_metrics(profile, backend, ttft):
    flags = [*GENERATE, "--num-prompts", "8", "--backend", backend, "--goodput", "ttft:90"]
    _, result = profile(Script(first=0.1, gap=0.03), *flags)
    assert (result["total_input_tokens"], result["total_output_tokens"], result["request_goodput"]) == (72, 48, 0)
    # A busy machine can only add to the server's sleeps, so these are bounds and identities, not timings.
    assert result["min_ttft_ms"] >= ttft - 2 and result["min_e2el_ms"] >= ttft + 148
    assert result["mean_tpot_ms"] == pytest.approx(result["mean_itl_ms"], rel=1e-3)
    assert result["mean_e2el_ms"] == pytest.approx(result["mean_ttft_ms"] + 5 * result["mean_tpot_ms"], rel=1e-3)
    assert result["output_throughput"] == pytest.approx(48 / result["duration"])
    assert result["max_client_wait_ms"] >= ttft + 148


def test_a_server_that_ignores_ignore_eos_is_timed_but_not_passed(profile):
    status, result = profile(Script("stops"), *GENERATE)
    assert (status, result["verdict"], result["completed"], result["short_replies"]) == (2, "inconclusive", 24, 24)


LONG_CHAT = [*CHAT, "--num-prompts", "6", "--random-output-len", "400"]


class Hiding(Script):
    """Its answer is the same however long it has reasoned."""

    async def generate(self, request, body, *rest):
        return await super().generate(request, {**body, "max_tokens": 400}, *rest)


@pytest.mark.parametrize(
    ("fault", "flags", "verdict", "words"),
    [
        ("hides reasoning", [], "identical", "exactly the same values as when idle"),
        ("hides uncounted", [], "inconclusive", "or chunks were lost"),
        (
            "hides uncounted",
            ["--extra-body", '{"include_reasoning": false}'],
            "identical",
            "exactly the same values as when idle",
        ),
        ("hides all", [], "inconclusive", "showed nothing"),
        ("hides the answer", [], "defect", "only 4 chunks came"),
    ],
)
def test_hidden_reasoning_is_no_broken_stream(profile, fault, flags, verdict, words):
    _, result = profile(Hiding(fault), *LONG_CHAT, *flags)
    assert (result["verdict"], result["failed"]) == (verdict, 6 * (verdict == "defect")) and words in result["summary"]


def test_hidden_reasoning_does_not_flatter_tpot(profile):
    _, result = profile(Hiding("hides reasoning", gap=0.005), *LONG_CHAT)
    assert (result["total_output_tokens"], result["hidden_reasoning_tokens"]) == (6 * 400, 6 * 396)
    assert result["mean_tpot_ms"] == pytest.approx(result["mean_itl_ms"], rel=1e-3)


def test_a_tool_call_in_one_chunk_is_no_broken_stream():
    call = {"function": {"arguments": json.dumps({"text": "word " * 100})}}
    reply = Reply(finish="tool_calls")
    usage = {"completion_tokens": 110, "completion_tokens_details": {"reasoning_tokens": 0}}
    take_events(reply, [{"choices": [{"delta": {"tool_calls": [call]}}], "usage": usage}], 1.0)
    check_complete(reply, 128, ignores_eos=False, streamed=True)
    assert not reply.sparse


@pytest.mark.parametrize("names", [("--input-len", "--output-len"), ("--isl", "--osl")])
def test_other_names_for_the_lengths(profile, names):
    _, result = profile(Script(), "--num-prompts", "2", names[0], "7", names[1], "5")
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (14, 10)


def test_extra_body_and_chosen_timings(profile, capsys):
    script, chosen = Script(), "ttft,client_queue_time,e2el_including_client_queue"
    _, result = profile(
        script, *GENERATE, "--top-k", "3", "--extra-body", '{"top_k": 5}', "--percentile-metrics", chosen
    )
    shown = capsys.readouterr().out
    assert script.seen[-1]["top_k"] == 5 and "TTFT" in shown and "TPOT" not in shown and result["mean_tpot_ms"] >= 0
    both = result["mean_client_queue_time_ms"] + result["mean_e2el_ms"]
    assert result["mean_e2el_including_client_queue_ms"] == pytest.approx(both, rel=1e-3)


@pytest.mark.parametrize("flags", [["--extra-body", "[1]"], ["--extra-body", "a:1"], ["--percentile-metrics", "ttf"]])
def test_bad_values_are_refused_by_flag(flags, capsys):
    assert main(["profile", "-m", "M", "--port", str(free_port()), *flags]) == 2
    assert f"{flags[0]} takes" in capsys.readouterr().err


def test_help_tells_where_we_differ_from_the_other_tools(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["profile", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "only changes how the dataset is loaded" in shown and "the defaults differ" in shown


def test_chunks_that_bear_no_token_are_not_timed():
    reply = Reply()
    take_lines(reply, b': ping\n\ndata:{"choices":[{"delta":{"role":"assistant","content":""}}]}\n', 1.0)
    take_lines(reply, b'data: {"choices":[{"delta":{"content":"ab"}}]}\n', 2.0)
    take_lines(reply, b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n', 3.0)
    assert (reply.times, reply.finish, reply.done) == ([2.0], "stop", True)


def test_the_commands_that_users_already_have(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "M").mkdir()
    (tmp_path / "embeddings.jsonl").write_text("".join(f'{{"text": "line {n}"}}\n' for n in range(5)))
    genai, script = "profile -m M --service-kind openai --endpoint-type embeddings", Script()
    with serving(script) as url:
        assert main(f"{genai} --batch-size 2 --input-file embeddings.jsonl --url {url}".split()) == 0
        assert len(script.seen[-1]["input"]) == 2 and script.seen[-1]["input"][0].startswith("line")
        assert "avg min max p99 p90 p75" in " ".join(capsys.readouterr().out.split())
        assert main(f"{genai} --extra-inputs user:sample_user --url {url.removeprefix('http://')}".split()) == 0
        assert script.seen[-1]["user"] == "sample_user"
        random = "--num-prompts 20 --dataset-name random --random-input-len 200 --random-output-len 200"
        assert main(f"profile --backend vllm --base-url {url} --model M --request-rate inf {random}".split()) == 0
    assert script.paths == {"/v1/embeddings", "/v1/completions"} and script.seen[-1]["ignore_eos"]
    assert "Total generated tokens 4,000" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("flags", [["--ramp-up-strategy", "linear"], ["--request-rate", "0"], ["--backend", "tgi"]])
def test_flags_are_refused_by_name(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["profile", "-m", "M", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_no_server(tmp_path, capsys):
    assert main(["profile", "-m", str(tmp_path), "--port", str(free_port()), *EMBED]) == 2
    assert "cannot connect" in capsys.readouterr().err


def when_under_way(script, action):
    def wait():
        while len(script.seen) < 60:
            time.sleep(0.01)
        action()

    threading.Thread(target=wait, daemon=True).start()


def test_a_server_that_dies_ends_the_run(profile):
    script = Script(first=0.005)
    when_under_way(script, lambda: script.stop())
    status, result = profile(script, *EMBED, "--request-count", "100000")
    assert status == 2 and "gone" in result["ended_early"] and result["completed"] and result["failed"] < 100


@pytest.mark.parametrize(("flag", "ending"), [("--silence", "silent"), ("--timeout", "gone")])
def test_a_server_that_hangs_ends_the_run(profile, flag, ending):
    status, result = profile(Script("hang", after=40), *EMBED, "--request-count", "100000", flag, "0.5")
    assert status == 2 and ending in result["ended_early"]


def test_ctrl_c_keeps_the_figures_and_nothing_heavy_is_imported(tmp_path):
    script = Script(first=0.005)
    with serving(script) as url:
        flags = ["-m", tmp_path, "--url", url, *EMBED, "--request-count", "100000", "--artifact-dir", tmp_path]
        command = [sys.executable, "-X", "importtime", "-m", "numdrift", "profile", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
            when_under_way(script, lambda: run.send_signal(signal.SIGINT))
            shown, imports = run.communicate(timeout=120)
    assert run.returncode == 130 and "Request latency" in shown
    assert json.loads(next(tmp_path.glob("*.json")).read_text())["completed"] > 0
    assert not {"torch", "vllm", "pandas"} & set(imports.split())


def test_a_rate_that_the_client_cannot_keep_is_its_own_fault(profile, monkeypatch):
    monkeypatch.setattr("numdrift.load.values.Values.is_wrong", lambda *_: time.sleep(0.03) or False)
    assert profile(Script(), *EMBED)[1]["client_limited"]
