"""The runtime inside each pod. Standard library only, apart from the trainers."""
