"""Real top-k/top-p code, run on logits in any memory layout."""
