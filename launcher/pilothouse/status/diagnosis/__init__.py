"""Why a run died, from its objects, logs and artifacts."""
