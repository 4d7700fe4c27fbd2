"""Why a run failed, from its Kubernetes objects, its logs and its artifacts."""
