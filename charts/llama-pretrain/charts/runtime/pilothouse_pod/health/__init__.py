"""The probe's decisions: which nodes to try together, and what their figures say. All of it is pure."""
