"""Finding layouts."""
