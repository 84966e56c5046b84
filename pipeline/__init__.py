"""The Beam pipeline that turns a recipe into WebDataset shards and a report."""

from typing import Literal

GeneratorName = Literal["emuru", "constant", "pen"]

# In pipeline order. The pen is last, because it can write any text that the neural generators cannot.
GENERATORS: tuple[GeneratorName, ...] = ("emuru", "constant", "pen")
GC_THRESHOLD = 50_000  # with the default, garbage collection takes much of the time of importing large libraries
