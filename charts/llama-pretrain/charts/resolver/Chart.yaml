apiVersion: v2
name: resolver
description: The steps that turn values into run.json. Helm stores no subchart in a release, whose Secret holds 1 MiB
type: library
version: 0.1.0
