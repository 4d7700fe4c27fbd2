"""The keeper: it takes dead and bad nodes out from under runs. Standard library only.

`decisions.py` and what it imports are pure, and the `pilothouse` command uses them too.
"""
