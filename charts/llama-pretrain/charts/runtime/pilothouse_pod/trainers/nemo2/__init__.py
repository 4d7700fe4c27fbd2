"""Our entry file over the recipes of nemo_toolkit 2.5."""
