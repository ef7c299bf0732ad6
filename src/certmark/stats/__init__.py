"""Every bound, radius and p-value. NumPy and SciPy only; docs/guarantees.md has the proofs."""
