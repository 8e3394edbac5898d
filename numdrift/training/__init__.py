"""Check a trainer while it runs."""
