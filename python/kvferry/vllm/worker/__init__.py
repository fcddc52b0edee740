"""The connector's half in each of vLLM's workers, which acts. `half` joins its parts."""
