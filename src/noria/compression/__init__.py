"""Writing checkpoints: compressed copies, and the originals back."""
