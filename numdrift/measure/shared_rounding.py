# MOVED
from numdrift.measure.scale import FEWEST_VALUES, unshared_part  # noqa: F401
from numdrift.measure.scale import WeightRounding as Outputs  # noqa: F401
