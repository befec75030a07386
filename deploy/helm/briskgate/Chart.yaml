apiVersion: v2
name: briskgate
description: A low-latency, OpenAI-compatible gateway for GPT models
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.25.0-0"
