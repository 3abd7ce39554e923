"""The array types that cross module boundaries, and two operations that NumPy lacks."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

# In stored records, arrays are JSON lists.
_READ, _WRITE = (
    PlainValidator(lambda lists: np.asarray(lists)),
    PlainSerializer(lambda array: array.tolist()),
)
Floats = Annotated[NDArray[np.floating[Any]], _READ, _WRITE]
Ints = Annotated[NDArray[np.integer[Any]], _READ, _WRITE]
Mask = NDArray[np.bool_]


def ratio(above: Floats | float, below: Floats | Ints) -> Floats:
    """A quotient that is 0 where there is nothing to divide by."""
    out = np.zeros(np.broadcast_shapes(np.shape(above), below.shape))
    return np.divide(above, below, out=out, where=below > 0)


def sums_by(groups: Ints, values: Floats, count: int = 0) -> Floats:
    """Sum the columns of `values` within groups numbered from 0, of which there are `count`."""
    return np.array([np.bincount(groups, row, count) for row in values])
