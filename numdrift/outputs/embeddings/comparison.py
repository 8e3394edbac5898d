# MOVED
from numdrift.compare.vectors.comparison import Analysis  # noqa: F401
from numdrift.compare.vectors.comparison import VectorComparison as Comparison  # noqa: F401
from numdrift.compare.vectors.judging import compare_vectors as compare  # noqa: F401
