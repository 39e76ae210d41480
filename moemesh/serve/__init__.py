"""One engine behind gRPC and HTTP. docs/serving.md describes both."""
