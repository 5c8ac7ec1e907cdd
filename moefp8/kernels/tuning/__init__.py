"""Which Spec to run: costs, heuristics and the catalogue."""
