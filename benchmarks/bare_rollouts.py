"""What an expert would write in place of `rollouts`: python benchmarks/bare_rollouts.py MODEL ROLLOUTS [plain]

One pass in float64 and one in bfloat16 of a Llama, with all rollouts through a layer before the next. With `plain`, it
is one ordinary pass in bfloat16.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

PACKED = 24  # rollouts that share one call of a layer

torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
records = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
rows = [torch.tensor(record["prompt_ids"] + record["completion_ids"]) for record in records]
packs = [rows[first : first + PACKED] for first in range(0, len(rows), PACKED)]


def logprobs(states: torch.Tensor, ids: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    blocks = zip(states[:-1].split(256), ids[1:, None].split(256))
    return torch.cat([(block @ head.T).float().log_softmax(1).gather(1, tokens) for block, tokens in blocks])


def by_layers(dtype: torch.dtype) -> torch.Tensor:
    body, calls = model.model, []
    states = [body.embed_tokens(torch.cat(pack))[None].to(dtype) for pack in packs]
    for pack, own in zip(packs, states):
        positions = torch.cat([torch.arange(len(row)) for row in pack])
        starts = torch.arange(len(positions)) - positions
        mask = (starts[:, None] == starts).tril()[None, None]
        calls.append({"attention_mask": mask, "position_embeddings": body.rotary_emb(own, positions[None])})
    wide = type(body.layers[0])(model.config, 0).to(dtype)
    for layer in body.layers:
        wide.load_state_dict(layer.state_dict())
        states = [wide(own, **call) for own, call in zip(states, calls)]
    return logprobs(body.norm(torch.cat(states, 1))[0], torch.cat(rows), model.lm_head.weight.to(dtype))


if sys.argv[3:]:
    for row in rows:
        print(logprobs(model.model(row[None], use_cache=False)[0][0], row, model.lm_head.weight).mean())
else:
    print("floor:", float((by_layers(torch.float64) - by_layers(torch.bfloat16)).abs().mean()))
