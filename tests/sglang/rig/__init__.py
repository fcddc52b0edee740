"""Real SGLang engines and sglang-router, for the tests in this folder."""
