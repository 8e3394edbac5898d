"""In a mixture of experts, rounding can send a token to another expert. The error is large, but no defect."""

# A suffix for a precision: run the exact model, but flip every choice of expert that this precision could flip.
TIES = "/ties"
# This share of that run's error counts as normal rounding error, so even the strictest limit allows 1.3 times it.
TIE_WEIGHT = 0.65
