"""Generation of verified lines with a trained model."""
