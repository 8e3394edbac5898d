"""The vLLM engine. Needs nothing that a vLLM environment lacks."""
