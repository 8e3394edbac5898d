"""Batch runs: notebooks through papermill, shared reports analysed again, and sweeps."""
