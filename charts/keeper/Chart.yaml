apiVersion: v2
name: keeper
description: Takes dead and bad nodes out from under Pilothouse's runs
type: application
version: 0.1.0
keywords: [gke, jobset, kueue]
