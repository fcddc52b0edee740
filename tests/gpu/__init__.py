"""The suite for a real GPU, with real torch processes. docs/internals/testing.md describes it."""
