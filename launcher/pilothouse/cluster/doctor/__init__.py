"""Checking a cluster against a rendered run."""
