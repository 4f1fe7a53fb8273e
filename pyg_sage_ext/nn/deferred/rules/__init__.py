"""Which torch functions treat each row alone. A function without a rule gets all its rows.

A rule takes the `Call` and the function's own arguments. It returns the result, made of stand-ins,
or None where these arguments mix rows or are not understood.
"""

from pyg_sage_ext.nn.deferred.dispatch import apply, name_of
from pyg_sage_ext.nn.deferred.rules import (  # they register on import
    convs,
    elements,
    norms,
    queries,
    rows,
    shapes,
)

__all__ = ["apply", "convs", "elements", "name_of", "norms", "queries", "rows", "shapes"]
