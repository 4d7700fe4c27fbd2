"""The trainers' checkpoint folders."""
