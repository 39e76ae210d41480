"""What fits in memory, and what a step costs. Nothing here needs weights or real devices."""
