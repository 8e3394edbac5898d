"""One engine against another."""
