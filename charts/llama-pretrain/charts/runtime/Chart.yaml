apiVersion: v2
name: runtime
description: The pod's Python. Helm stores no subchart in a release, so its Secret holds this code only in the manifests
version: 0.1.0
