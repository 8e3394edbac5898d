"""The load generator and its statistics. Imports neither torch nor vLLM, nor pandas."""
