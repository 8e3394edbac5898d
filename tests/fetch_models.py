"""Downloads the published models of the tests, file by file. vLLM would list them first, which not every mirror can."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    for name in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ):
        SentenceTransformer(name, device="cpu")
