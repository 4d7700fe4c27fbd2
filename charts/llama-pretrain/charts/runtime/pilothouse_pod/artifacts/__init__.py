"""The pod's log and records, and their way to the artifact folder."""
