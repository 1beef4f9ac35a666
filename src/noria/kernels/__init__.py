"""Products of activations with a stored matrix that arrives in pieces."""
