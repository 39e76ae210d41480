"""Changes to a running model: its weights, adapters and placement."""
