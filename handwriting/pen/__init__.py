"""The pen: a generator that renders handwriting from centerline strokes, without trained weights.

A line passes through `style`, `deformation`, `layout`, `diacritics`, `trajectory` and `rasterizer`. In all of them,
the order of the random draws determines the output for a seed.
"""
