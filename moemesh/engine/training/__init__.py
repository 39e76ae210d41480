"""Training a LoRA adapter on a loaded model."""
