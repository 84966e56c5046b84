"""Convert a run into the dataset formats of OCR trainers. `pipeline.export` is the command."""
