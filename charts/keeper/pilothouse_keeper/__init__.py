"""The keeper: it moves runs off dead and bad nodes.

It imports only the standard library, and the pod's modules that are linked in the chart's shared/ folder.
`decisions/` and what it imports are pure, and the `pilothouse` command uses them too.
"""
