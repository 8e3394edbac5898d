"""Specs, findings, results and captures, and their files."""
