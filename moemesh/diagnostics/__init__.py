"""The commands that check and time moemesh on a machine: `bench`, `selftest` and `gpu-check`."""
