"""Real vLLM engines, and the tiny models that they serve, for tests."""
