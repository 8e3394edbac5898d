"""The suspects that a finding has cleared, in plain words."""

from __future__ import annotations

from typing import Any

from numdrift.report.summary import Group

SUSPECTS = {
    "special-tokens": "missing or extra special tokens",
    "text-normalization": "another cleaning or casing of the text",
    "prompt": "a missing or extra prefix",
    "truncation": "truncation at another length",
    "position-ids": "shifted position ids",
    "attention-mask": "another attention mask",
    "padding": "padding that leaks into the result",
    "activation": "another activation function",
    "weights": "another checkpoint, or tensors left unloaded",
    "pooling": "another pooling",
    "missing-module": "a skipped module",
    "normalization": "missing or extra normalization",
    "dimensions": "vectors cut to fewer dimensions",
    "order": "results in the wrong order",
    "running-sum": "a pooler that sums across the whole batch",
    "overflow": "overflow in float16",
    "precision": "weights rounded to a lower dtype",
    "quantization": "quantization",
    "state": "state left by earlier requests",
    "config": "a config field that is ignored or misread",
    "logit-scale": "another scale of the logits",
    "kv-cache": "a rounded, stale or incomplete KV cache",
    "adapter": "a missing or misapplied adapter",
    "routing": "other experts, or other weights for them",
    "alignment": "values shifted against their tokens",
    "penalties": "penalties in the logprobs",
    "logprob-mode": "logprobs before the temperature or after the filters",
    "score-activation": "another sigmoid or softmax",
    "token-types": "wrong token types",
    "pair-order": "query and document exchanged",
    "label-order": "labels in another order",
    "kernel-choice": "the choice of matrix-product kernel",
}


def ruled_out(group: Group) -> list[str]:
    """What one check has cleared does not count if another check of the same defect names it as a cause."""
    findings = [check.finding for check in group.checks]
    named = {cause.id for finding in findings for cause in finding.causes}
    cleared = [words for finding in findings for words in _cleared(finding.metrics, named)]
    return list(dict.fromkeys(cleared))


def _cleared(metrics: dict[str, Any], named: set[str]) -> list[str]:
    """`tried` says which parts of a cause were searched. A test that needs no search gives only the cause."""
    tried = metrics.get("tried") or [{"cause": name} for name in metrics.get("ruled_out") or []]
    return [_in_words(**entry) for entry in tried if entry["cause"] not in named]


def _in_words(cause: str, part: str = "", edits: int = 1, ran: int = 1) -> str:
    words = part or SUSPECTS.get(cause, cause)
    if ran < edits:
        return f"{words} (the {ran} of {edits} variants that the model could run)"
    return f"{words} ({ran} variants)" if ran > 1 else words
