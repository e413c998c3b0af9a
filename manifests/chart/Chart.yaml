apiVersion: v2
name: kvscope
description: A Kubernetes operator that makes vLLM's prefix cache safe to share
type: application
version: 0.1.0
appVersion: 0.1.0
# Serving pods use the preStop `sleep` action.
kubeVersion: ">=1.30.0-0"
keywords: [vllm, llm, prefix-cache, multi-tenancy, operator]
