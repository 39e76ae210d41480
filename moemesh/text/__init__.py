"""Text in and out: tokenizers, chat templates and streaming. Nothing here imports JAX."""
