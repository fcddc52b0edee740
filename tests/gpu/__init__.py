"""The suite for a real GPU, with real torch processes. docs/guides/gpu.md says how to run it."""
