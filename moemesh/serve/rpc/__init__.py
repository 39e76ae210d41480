"""The gRPC services, and the client of our own."""
