"""The method, for any kind of output: `fit` the reference to an engine, `search` for edits, and `prove` each one."""
