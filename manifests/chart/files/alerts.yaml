# Prometheus rules. Each alert has an entry of its name in docs/guides/runbook.md.
groups:
  - name: kvscope
    rules:
      - alert: KvscopeOwnerMismatch
        # Not an increase: one mismatch is too many, so it fires for as long as the pod lives.
        expr: max by (namespace, cache_namespace, pod) (kvscope_owner_mismatches_total) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} found a hit on another owner's blocks, and refused it"
          runbook: docs/guides/runbook.md#kvscopeownermismatch

      - alert: KvscopePolicyNotEnforced
        expr: |
          max by (namespace, cache_namespace) (kvscope_cache_namespace_pods{state="ready"})
            > max by (namespace, cache_namespace) (kvscope_cache_namespace_pods{state="enforcing"})
          or max by (namespace, cache_namespace) (kvscope_bundle_broken) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A pod of {{ $labels.namespace }}/{{ $labels.cache_namespace }} does not enforce the newest policy"
          runbook: docs/guides/runbook.md#kvscopepolicynotenforced

      - alert: KvscopeOperatorSilent
        # The pods' own view, since an operator that is down reports nothing.
        expr: max by (namespace, cache_namespace) (kvscope_policy_age_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A pod of {{ $labels.namespace }}/{{ $labels.cache_namespace }} no longer hears from the operator"
          runbook: docs/guides/runbook.md#kvscopeoperatorsilent

      - alert: KvscopeSourceStale
        expr: |
          count by (namespace, kind, name) (
            kvscope_resource_condition{
              kind=~"Model|Adapter", type="Ready", reason!~"AwaitingApproval|Enforcing|Loading|PolicyNotEnforced"
            } == 0
            or kvscope_resource_condition{type="SourceStale"} == 1
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} cannot follow its source"
          runbook: docs/guides/runbook.md#kvscopesourcestale

      - alert: KvscopeRolloutStalled
        expr: |
          max by (namespace, name) (
            kvscope_resource_condition{kind="CacheNamespace", type="Stalled", reason!="PolicyNotEnforced"}
          ) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "CacheNamespace {{ $labels.namespace }}/{{ $labels.name }} needs a person to go on"
          runbook: docs/guides/runbook.md#kvscoperolloutstalled

      - alert: KvscopeGuaranteeBreached
        expr: |
          sum by (namespace, cache_namespace, scope) (increase(kvscope_guarantee_breached_blocks_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.scope }} lost guaranteed blocks in {{ $labels.namespace }}/{{ $labels.cache_namespace }}"
          runbook: docs/guides/runbook.md#kvscopeguaranteebreached

      - alert: KvscopeDiskTierFailing
        # A file is `missing` when another pod has just evicted it. One torn file is no failing disk either.
        expr: |
          sum by (namespace, cache_namespace, pod, cause) (increase(kvscope_disk_failures_total{cause!="missing"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The disk tier of {{ $labels.namespace }}/{{ $labels.pod }} keeps failing: {{ $labels.cause }}"
          runbook: docs/guides/runbook.md#kvscopedisktierfailing

  # The last 15 minutes against the two hours before them.
  - name: kvscope-hit-rate
    rules:
      - record: cache_namespace:kvscope_reused_tokens:rate15m
        expr: sum by (namespace, cache_namespace) (rate(kvscope_reused_tokens_total[15m]))

      # Misses that somebody asked for are left out, so that they move nothing.
      - record: cache_namespace:kvscope_reusable_tokens:rate15m
        expr: |
          cache_namespace:kvscope_reused_tokens:rate15m + sum by (namespace, cache_namespace) (
            rate(kvscope_recomputed_tokens_total{reason!~"rotated|adapter-changed|bypassed"}[15m])
          )

      # Absent below 100 prompt tokens a second, where a few requests would swing it.
      - record: cache_namespace:kvscope_hit_rate:change
        expr: |
          cache_namespace:kvscope_reused_tokens:rate15m / (cache_namespace:kvscope_reusable_tokens:rate15m > 100)
          - avg_over_time(cache_namespace:kvscope_reused_tokens:rate15m[2h] offset 15m)
            / (avg_over_time(cache_namespace:kvscope_reusable_tokens:rate15m[2h] offset 15m) > 100)

      # Present when a pod came, went or restarted in the time that the comparison draws on.
      - record: cache_namespace:kvscope_pods_changed:count150m
        expr: |
          count by (namespace, cache_namespace) (
            max_over_time(kvscope_engine_info[150m])
              unless on (namespace, pod) (kvscope_engine_info and on (namespace, pod) kvscope_engine_info offset 150m)
            or resets(kvscope_prefill_seconds_total[150m]) > 0
          )

      - alert: KvscopeHitRateFell
        expr: cache_namespace:kvscope_hit_rate:change < -0.15 unless cache_namespace:kvscope_pods_changed:count150m
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.namespace }}/{{ $labels.cache_namespace }} fell, and no roll explains it"
          runbook: docs/guides/runbook.md#kvscopehitratefell

      - alert: KvscopeHitRateRose
        expr: cache_namespace:kvscope_hit_rate:change > 0.15 unless cache_namespace:kvscope_pods_changed:count150m
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.namespace }}/{{ $labels.cache_namespace }} rose, and no roll explains it"
          runbook: docs/guides/runbook.md#kvscopehitraterose
