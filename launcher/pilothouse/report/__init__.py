"""How fast a run went: from its artifact folder or any training log, to text, JSON, CSV and a page."""
