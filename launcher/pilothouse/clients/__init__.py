"""Thin clients for Helm, Kubernetes and storage."""
