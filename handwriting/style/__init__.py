"""Handwriting styles: their parameters, their geometric transform, and sampling of style references."""
