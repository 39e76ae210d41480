"""The KV cache: its arrays on the devices, and the pages and prefixes that the host tracks."""
