"""Probes of the kernels that an engine calls."""
