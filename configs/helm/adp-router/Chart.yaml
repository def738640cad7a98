apiVersion: v2
name: adp-router
description: vLLM replicas with adp-router as their sidecar, and as their front or their gateway's endpoint picker
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
