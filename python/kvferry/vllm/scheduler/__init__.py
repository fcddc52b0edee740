"""The connector's half in vLLM's scheduler, which decides. `half` joins its parts."""
