"""The stages of `moemesh gpu-check`, and its report."""
