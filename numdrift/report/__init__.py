"""Runs notebooks through papermill and writes the report."""
