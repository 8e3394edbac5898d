"""In a mixture of experts, rounding can send a token to another expert. That is large, and still no defect."""

TIES = "/ties"  # behind a precision: the exact model, with every choice flipped that this precision could flip
TIE_WEIGHT = 0.65  # of that replay's error, as a floor; the narrowest noise band then ends at 1.3 times the error
