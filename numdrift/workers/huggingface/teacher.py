"""The reference as a language model under teacher forcing: it scores tokens that it is given."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from numdrift.protocol.channel import Message, Refusal, pack_rows
from numdrift.protocol.generation import TOP
from numdrift.protocol.inputs import NO_TEXT, Input
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.replay import Replay
from numdrift.workers.huggingface.tokenizing import prompt_ids

HEAD = Recipe(output="logits")
POSITIONS_AT_ONCE = 256


class Teacher:
    replay: Replay

    def _logits(self, sequences: list[list[int]], precision: str, device: str) -> Iterator[torch.Tensor]:
        """In float64 on the CPU, for every token but the last of each sequence, in blocks."""
        jobs = [(Recipe(token_ids=tuple(ids[:-1])), NO_TEXT) for ids in sequences]
        states = {number: found for number, _, found in self.replay.states(jobs, precision, device)}
        if len(states) < len(jobs):
            raise Refusal("a sequence has more tokens than the model has positions, or ids outside its vocabulary.")
        for block in torch.cat([states[number] for number in range(len(jobs))]).split(POSITIONS_AT_ONCE):
            yield self.replay.finishing(HEAD, block.to(device)).to("cpu", torch.float64)

    def prompt_ids(self, texts: list[Input], chat: bool) -> Message:
        tokenizer = self.replay.tokenizing.tokenizer
        if chat and not tokenizer.chat_template:
            return Message()
        special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
        return Message({"special": special}, pack_rows([prompt_ids(tokenizer, text, chat) for text in texts]))

    def token_texts(self) -> Message:
        tokenizer = self.replay.tokenizing.tokenizer
        return Message({"texts": tokenizer.batch_decode([[token] for token in range(len(tokenizer))])})

    def teach(self, sequences: list[list[int]], picks: list[list[int]], precision: str, device: str) -> Message:
        """At each position, the logprobs of the token ids in `picks` and of the most likely tokens."""
        parts = []
        blocks = zip(self._logits(sequences, precision, device), torch.tensor(picks).split(POSITIONS_AT_ONCE))
        for logits, wanted in blocks:
            total = logits.logsumexp(1, keepdim=True)
            logprobs = logits - total if precision == "float64" else logits.float().log_softmax(1).double()
            best = logprobs.topk(TOP)
            parts.append((logprobs.gather(1, wanted.clamp(0, logits.shape[1] - 1)), best.indices, best.values, total))
        names = ("picked", "top_ids", "top", "log_total")
        return Message({}, {name: torch.cat(values).numpy() for name, values in zip(names, zip(*parts))})

    def whole_logits(self, sequences: list[list[int]], start: int, device: str) -> Message:
        """The reference's logits that predict each token from `start` on."""
        wanted = np.concatenate([np.arange(1, len(ids)) >= start for ids in sequences])
        logits = torch.cat([block.float() for block in self._logits(sequences, "float64", device)])
        return Message({}, {"logits": logits.numpy()[wanted]})

    def stepwise(self, sequences: list[list[int]], start: int, precision: str, device: str) -> Message:
        """Logprobs of the tokens from `start` on, decoded one at a time in one batch, with a cache."""
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in sequences], True).to(device)
        cache, found = None, []
        with self.replay.network.running(precision, device) as model:
            for position in range(start, ids.shape[1]):
                fed = ids[:, 0 if cache is None else position - 1 : position]
                output = model(input_ids=fed, past_key_values=cache, use_cache=True)
                cache, logits = output.past_key_values, self.replay.finishing(HEAD, output[0][:, -1])
                found.append(logits.float().log_softmax(1).gather(1, ids[:, position, None]))
        rows = [row[: len(own) - start] for row, own in zip(torch.cat(found, 1), sequences)]
        return Message({}, {"logprobs": torch.cat(rows).double().cpu().numpy()})
