"""kvferry beside its peers, interleaved, on the same scattered pages. Run scripts/compare."""
