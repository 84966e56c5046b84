"""The trainer, optimizer and batch dataset that all models share."""
