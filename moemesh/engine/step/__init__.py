"""The compiled programs of a step, and their inputs."""
