"""PEFT LoRA adapters on streamed models."""
