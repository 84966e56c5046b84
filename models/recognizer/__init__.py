"""Line recognizers, for verification, forced alignment and evaluation."""
