apiVersion: v2
name: resolver
description: Works out from the values what Kubernetes needs. Helm stores no subchart in a release, whose Secret holds 1 MiB
type: library
version: 0.1.0
