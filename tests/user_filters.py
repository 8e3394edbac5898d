"""Filters as a kernel author would bring them. They share nothing with numdrift's."""

import os

import torch


def right(logits, k, p):
    out = torch.full(logits.shape, -torch.inf)
    for row, values in enumerate(logits):
        best, tokens = values.double().topk(len(values) if k is None else int(k[row]))
        mass = best.softmax(0)
        keep = len(best) if p is None or p[row] >= 1 else int((mass.cumsum(0) - mass < p[row]).sum())
        out[row, tokens[:keep]] = values[tokens[:keep]]
    return out


def renormalizes(logits, k, p):
    return right(logits, k, p).log_softmax(1)


def masks_with_a_number(logits, k, p):
    return right(logits, k, p).clamp(min=-1e9)


def wants_contiguous(logits, k, p):
    assert logits.is_contiguous(), "make it contiguous"
    return right(logits, k, p)


def reads_as_contiguous(logits, k, p):
    return right(logits.as_strided(logits.shape, (logits.shape[1], 1)), k, p)


def ignores_the_offset(logits, k, p):
    return right(logits.as_strided(logits.shape, logits.stride(), 0), k, p)


def ignores_the_offset_in_place(logits, k, p):
    logits = logits.contiguous()
    logits.as_strided(logits.shape, logits.stride(), 0).copy_(ignores_the_offset(logits, k, p))
    return logits


def writes_past_the_end(logits, k, p):
    out = right(logits, k, p)
    if logits.stride(1) == 1:
        logits.as_strided((1,), (1,), logits.storage_offset() + (len(logits) - 1) * logits.stride(0) + logits.shape[1])[
            0
        ] = 0
    return out


def p_first(logits, k, p):
    return right(right(logits, None, p), k, None)


def k_plus_one(logits, k, p):
    return right(logits, None if k is None else (k + 1).clamp(max=logits.shape[1]), p)


def skips_p(logits, k, p):
    return right(logits, k, None)


def implicit_k(logits, k, p):
    return right(logits, torch.full((len(logits),), 37).clamp(max=logits.shape[1]) if k is None else k, p)


def both(logits, k, p):
    return p_first(logits.as_strided(logits.shape, (logits.shape[1], 1)), k, p)


def dies(logits, k, p):
    os._exit(9)
