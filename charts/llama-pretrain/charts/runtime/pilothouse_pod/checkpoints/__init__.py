"""The checkpoint folder: what it holds, where a run resumes, and what is pruned."""
