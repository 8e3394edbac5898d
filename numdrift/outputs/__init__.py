"""Each kind of output: how it is captured, compared with the reference, and diagnosed."""
