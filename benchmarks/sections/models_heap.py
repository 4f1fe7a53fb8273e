"""The section `models` again, with glibc keeping its heap."""

import functools

from benchmarks.sections import HEAP_KEPT, models

ENVIRONMENT = HEAP_KEPT

measure = functools.partial(models.measure, judged=True)
