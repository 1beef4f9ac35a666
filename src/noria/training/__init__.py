"""Training a LoRA adapter: the data, the steps, and the state that a run resumes from."""
