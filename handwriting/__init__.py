"""Text sampling, the pen, image processing, augmentation and datasets. No module here imports torch or Beam."""
