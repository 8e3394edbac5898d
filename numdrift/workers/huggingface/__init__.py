"""The reference, and the transformers and sentence-transformers engines."""
