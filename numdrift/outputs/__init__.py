"""The kinds of output: how each is replayed, what its floor is, and its limits."""
