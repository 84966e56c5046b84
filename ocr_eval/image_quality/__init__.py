"""Image-quality metrics from the literature on handwriting generation."""
