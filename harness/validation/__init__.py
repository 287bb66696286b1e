"""JSON Schema validation of structured answers and of tools' arguments, in worker processes."""
