"""moemesh.proto, and the module that protoc makes of it. docs/development.md has the command."""
