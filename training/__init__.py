"""What every training script needs and none should repeat."""
