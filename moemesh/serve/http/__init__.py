"""The HTTP server. routes.py lists what it answers, and each API has a folder."""
