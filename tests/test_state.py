"""Each test of state catches a fault that is planted in an emulated server. It answers as vLLM's does."""

import json
import threading
import time

import pytest
import torch
import transformers
from servers import scripted
from support import SHORT, failing, logprob_parity, script_fails

import numdrift as nd

pytestmark = pytest.mark.engine
BLOCK = 16


class Planted:
    def __init__(self, folder, fault):
        self.model, self.fault = transformers.AutoModelForCausalLM.from_pretrained(folder).float(), fault
        self.random, self.turn = torch.Generator().manual_seed(0), threading.Lock()
        self.cache, self.running, self.drafted, self.is_dirty = [], set(), 0, False

    def pages(self):
        return {
            "/v1/models": lambda: {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 512}]},
            "/version": lambda: {"version": "0.0.1"},
            "/metrics": lambda: (
                f'vllm:cache_config_info{{block_size="{BLOCK}",enable_prefix_caching="True"}} 1\n'
                f"vllm:num_requests_running {len(self.running)}\n"
                f"vllm:spec_decode_num_draft_tokens_total {self.drafted}\n"
            ),
        }

    def hit(self, salt, prompt):
        ends = range(BLOCK, len(prompt), BLOCK)
        return max(
            (end for end in ends for own, ids in self.cache if (own, ids[:end]) == (salt, prompt[:end])), default=0
        )

    @torch.no_grad()
    def logits(self, ids, hidden):
        """`hidden` gives, for a causal mask, the queries and keys that do not meet."""
        mask = torch.ones(len(ids), len(ids), dtype=torch.bool).tril()
        if hidden:
            mask[hidden] = False
        return self.model(torch.tensor([ids]), attention_mask=mask[None, None], logits_to_keep=1).logits[0, -1]

    def hidden(self, salt, prompt, ids, hit, is_beside):
        is_partial = hit and not any((own, seen[: len(prompt)]) == (salt, prompt) for own, seen in self.cache)
        if (self.fault == "unseen" and hit) or (self.fault == "partly cached" and is_partial):
            return slice(hit, len(prompt)), slice(hit)
        is_at_an_edge = len(prompt) == 2 * BLOCK
        is_struck = {"beside": is_beside, "aborted": self.is_dirty, "edge": is_at_an_edge}.get(self.fault)
        return (slice(len(ids) - 1, None), slice(8)) if is_struck else None

    def draw(self, logits, request, ids):
        """The draft is what followed the last three tokens before."""
        guesses = [ids[at + 3] for at in range(len(ids) - 3) if ids[at : at + 3] == ids[-3:]]
        self.drafted += bool(guesses)
        temperature = request["temperature"]
        if guesses and self.fault == ("drafted samples" if temperature else "drafted"):
            return guesses[0]
        if not temperature:
            return int(logits.argmax())
        values, tokens = (logits / temperature).topk(max(request.get("top_k", -1), 0) or len(logits))
        mass = values.softmax(0)
        kept = mass * (mass.cumsum(0) - mass < request.get("top_p", 1) + 1e-9)
        return int(tokens[torch.multinomial(kept, 1, generator=self.random)])

    def __call__(self, request):
        if not isinstance(prompt := request.get("prompt"), list) or request.get("echo"):
            return 404, "", {}
        if request.get("stream"):
            self.is_dirty = True
            return iter([f"data: {json.dumps({'choices': [{'text': 'a'}]})}\n\n"])
        is_probe = len(prompt) > 1.5 * BLOCK and request["max_tokens"] <= 6
        self.running.add(id(request))
        time.sleep(0.15 * is_probe)
        is_beside = is_probe and len(self.running) > 1
        with self.turn:
            hit, ids, content = self.hit(request.get("cache_salt"), prompt), list(prompt), []
            for _ in range(request["max_tokens"]):
                logits = self.logits(ids, self.hidden(request.get("cache_salt"), prompt, ids, hit, is_beside))
                ids.append(self.draw(logits, request, ids))
                content.append({"id": ids[-1], "token": "x", "logprob": float(logits.log_softmax(0)[ids[-1]])})
                best = logits.log_softmax(0).topk(2)
                content[-1]["top_logprobs"] = [
                    {"id": int(token), "token": "x", "logprob": float(value)} for value, token in zip(*best)
                ]
            self.cache.append((request.get("cache_salt"), ids))
            self.is_dirty = False
        self.running.discard(id(request))
        usage = {"completion_tokens": len(content), "prompt_tokens_details": {"cached_tokens": hit}}
        return {"choices": [{"logprobs": {"content": content}}], "usage": usage}


def run_with(models, tmp_path, fault, has_script=False):
    server = Planted(models.generator(), fault)
    with scripted(server, server.pages()) as (url, _):
        engine = f"openai:url={url}/v1,dtype=float32"
        run = logprob_parity(str(tmp_path), models.generator(), engine, texts=SHORT[:2], new_tokens=4, samples=48)
        if has_script:
            assert script_fails(run.report)
            server.fault = ""
            assert not script_fails(run.report)
    return run.measured[0]


def test_a_right_server_passes_and_each_condition_is_shown_to_arise(models, tmp_path):
    comparison = run_with(models, tmp_path, "")
    nd.assert_rounding(comparison)
    exercised = comparison.answer("state").metrics["exercised"]
    assert all(exercised[name] for name in ("again", "partly cached", "beside", "aborted", "drafted"))


@pytest.mark.parametrize(
    ("fault", "conditions", "causes", "has_script"),
    [
        ("unseen", ["again", "partly cached"], {"kv-cache": "confirmed"}, True),
        ("partly cached", ["partly cached"], {"kv-cache": "confirmed"}, True),
        ("beside", ["beside"], {"state": "suspected"}, False),
        ("aborted", ["aborted"], {"state": "suspected"}, False),
        ("drafted", ["drafted"], {"state": "suspected"}, True),
        ("drafted samples", None, {"state": "suspected"}, True),
    ],
)
def test_a_fault_of_state_is_caught_under_its_condition(models, tmp_path, fault, conditions, causes, has_script):
    comparison = run_with(models, tmp_path, fault, has_script)
    assert failing(comparison) == {"state": causes} and comparison.finding.metrics.get("conditions") == conditions


def test_a_fault_at_the_edge_of_a_block_is_caught(models, tmp_path):
    assert list(failing(run_with(models, tmp_path, "edge", has_script=True))) == ["logprobs"]
