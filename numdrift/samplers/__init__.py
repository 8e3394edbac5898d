"""Top-k and top-p paths, checked against an exact filter."""
