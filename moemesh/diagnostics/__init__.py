"""What `moemesh gpu-check` measures on a card, and what `moemesh plan --compile` counts without one."""
