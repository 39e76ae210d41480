"""moemesh.proto, and the module that protoc makes of it. scripts/generate_options.py remakes that."""
