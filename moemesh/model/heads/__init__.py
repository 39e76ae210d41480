"""Draft heads: the multi-token-prediction layers that guess a model's next tokens from its hidden states."""
