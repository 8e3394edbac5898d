"""A whole engine in one file. It runs transformers in this process, and its keys plant a fault."""

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from numdrift.engines.engine import Engine
from numdrift.engines.keys import COMMON_KEYS, POSITIVE, TEXT, TypedKey
from numdrift.protocol.capture import TOP, Answer, Capture, Continuation
from numdrift.records.sentences import say
from numdrift.workers.huggingface.prompts import prompt_ids

SETTINGS = {"dtype": "float32", "device": "cpu"}
ENVIRONMENT = {"versions": {"toy": "1.0"}}
SCRIPT = """
{% set transformers = ["AutoModel", "AutoModelForCausalLM", "AutoTokenizer"] %}

{% macro embeddings() %}
    tokenizer, toy = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    means = [toy(**tokenizer({{ prefix | py }} + text, return_tensors='pt'))[0][0].mean(0) for text in TEXTS]
    return [(mean / mean.norm()).tolist() for mean in means]
{% endmacro %}

{% macro logprobs() %}
    toy = AutoModelForCausalLM.from_pretrained(MODEL)
    for ids in PROMPTS:
        tokens, values = [], []
        for _ in range(NEW_TOKENS):
            best = (toy(torch.tensor([ids + tokens])).logits[0, -1].detach() * {{ scale | py }}).log_softmax(0).max(0)
            tokens.append(int(best.indices))
            values.append(float(best.values))
        yield tokens, values
{% endmacro %}
"""


class ToyEmbedder:
    def __init__(self, name, prefix):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        self.prefix = prefix

    @torch.no_grad()
    def embed(self, texts, keep_caches=False):
        batches = [self.tokenizer(self.prefix + text.text, truncation=True, return_tensors="pt") for text in texts]
        means = torch.stack([self.model(**batch)[0][0].mean(0) for batch in batches])
        vectors = torch.nn.functional.normalize(means).numpy()
        return Capture(vectors, settings=dict(SETTINGS), environment=ENVIRONMENT, inputs=texts)


class ToyGenerator:
    def __init__(self, name, scale, seed):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
        self.scale, self.random = scale, torch.Generator().manual_seed(seed)

    def describe(self):
        return {"settings": dict(SETTINGS), "environment": ENVIRONMENT}

    def answer(self, prompts, tokens=1):
        return [Answer(prompt_ids(self.tokenizer, prompt)) for prompt in prompts]

    @torch.no_grad()
    def _logprobs(self, ids, last=0):
        return (self.model(torch.tensor([ids]), logits_to_keep=last).logits[0] * self.scale).log_softmax(1)

    def _drawn(self, logprobs, settings):
        if not settings["temperature"]:
            return int(logprobs.argmax())
        values, tokens = logprobs.topk(settings.get("top_k") or len(logprobs))
        mass = (values / settings["temperature"]).softmax(0)
        mass[mass.cumsum(0) - mass >= settings.get("top_p", 1)] = 0
        return int(tokens[torch.multinomial(mass, 1, generator=self.random)])

    def generate(self, prompts, tokens, settings, keep_caches=False):
        rows = [Continuation([], [], []) for _ in prompts]
        for prompt, row in zip(prompts, rows):
            for _ in range(tokens):
                (logprobs,) = self._logprobs(prompt + row.tokens, last=1)
                best = logprobs.topk(TOP)
                row.tokens.append(self._drawn(logprobs, settings))
                row.logprobs.append(float(logprobs[row.tokens[-1]]))
                row.top.append(list(zip(best.indices.tolist(), best.values.tolist())))
        return rows

    def score(self, sequences):
        return [self._logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist() for ids in sequences]


class Toy(Engine):
    kind = "toy"
    name = say("Toy")
    package = "toy"
    advice = {"prompt": say("leave `prefix` out"), "logit-scale": say("leave `scale` out")}
    keys = COMMON_KEYS | {"prefix": TEXT, "scale": TypedKey(POSITIVE, "a positive factor")}
    outputs = ("embeddings", "logprobs")
    script = SCRIPT

    def embedder(self, bench, spec):
        return ToyEmbedder(bench.model.source.name, spec.get("prefix", ""))

    def generator(self, bench, spec, seed, processed, plant):
        return ToyGenerator(bench.model.source.name, spec.get("scale", 1), seed)

    def script_facts(self, spec, model, capture):
        return {"prefix": spec.get("prefix", ""), "scale": spec.get("scale", 1)}


TOY = Toy()
