# A merge patch for the CacheNamespace.
spec:
  gateways:
    - apiKeys: [{secretRef: {name: litellm-gateway}}]
      tenantHeader: x-litellm-user_api_key_team_id
      principalHeader: x-litellm-user_api_key_user_id
      tenantSelector: {matchLabels: {via: litellm}}
