"""The engine's thread: it schedules, launches and reads each step."""
