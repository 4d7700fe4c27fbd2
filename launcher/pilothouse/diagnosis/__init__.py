"""Why a run died: from a release, an artifact folder or plain logs."""
