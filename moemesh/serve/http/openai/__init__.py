"""OpenAI's API. Each route translates onto the request path in service.py."""
