"""OpenAI's API, and the other HTTP routes."""
