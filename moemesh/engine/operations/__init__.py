"""What callers ask of the engine's thread. This code runs on their threads, and waits for that one."""
