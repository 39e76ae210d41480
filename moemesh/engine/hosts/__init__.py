"""One engine on many hosts."""
