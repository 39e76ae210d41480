"""Checkpoints: finding their files, matching their tensors to weights, and reading each device's share."""
