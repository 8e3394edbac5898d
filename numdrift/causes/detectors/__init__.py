"""Faults that are no edit of the reference, and so have a test of their own."""
