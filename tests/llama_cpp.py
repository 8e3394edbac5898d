"""Real llama.cpp on loopback, and GGUF files of a tiny Llama for it."""

import contextlib
import json
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import gguf
import pytest
import safetensors.torch
from servers import free_port

START_SECONDS = 60


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; install llama.cpp from conda-forge or Debian")


def converted(folder, target):
    """As llama.cpp's converter writes a Llama with SmolLM2's tokenizer, in float16."""
    config, tokenizer, own = (
        json.loads(Path(folder, f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(target, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads["q"])
    file.add_head_count_kv(heads["k"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    file.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    file.add_bos_token_id(vocabulary[own["bos_token"]])
    file.add_eos_token_id(vocabulary[own["eos_token"]])
    file.add_add_bos_token(False)
    file.add_chat_template(Path(folder, "chat_template.jinja").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(Path(folder, "model.safetensors")).items():
        if count := heads.get(name.split(".")[-2].removesuffix("_proj")):
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).reshape(tensor.shape)
        file.add_tensor(names.get_name(name, (".weight",)), (tensor.half() if tensor.ndim > 1 else tensor).numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return str(target)


def quantized(source, kind):
    target = Path(source).with_name(f"{kind}.gguf")
    if not target.exists():
        subprocess.run([program("llama-quantize"), source, target, kind, "1"], check=True, capture_output=True)
    return str(target)


def damaged(source, target, name):
    """The first row of that tensor is the second's."""
    shutil.copy(source, target)
    data = next(tensor.data for tensor in gguf.GGUFReader(target, "r+").tensors if tensor.name == name)
    data[0] = data[1]
    data.flush()
    return str(target)


@contextlib.contextmanager
def serving(file, *flags):
    """Yields the engine's spec."""
    port = free_port()
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", *flags]
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + START_SECONDS
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                assert server.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.1)
            yield f"openai:url=http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
