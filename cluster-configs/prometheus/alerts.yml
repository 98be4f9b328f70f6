# `promtool test rules alerts.test.yml` checks these. Each has a section in docs/runbooks.md.
groups:
  - name: forkyard-nodes
    rules:
      - alert: ForkyardNodeDown
        expr: up{job="forkyard"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} does not answer"
          runbook_url: docs/runbooks.md#forkyardnodedown
      - alert: ForkyardNodeNotReady
        expr: forkyard_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is not ready, and its /readyz says why"
          runbook_url: docs/runbooks.md#forkyardnodenotready
      - alert: ForkyardTargetsMissing
        expr: |
          absent(up{job="forkyard"})
          or
          max(sum without (state) (forkyard_catalog_workers))
            > (count(up{job="forkyard", role="worker"}) or vector(0))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus does not know all of the region's nodes
          runbook_url: docs/runbooks.md#forkyardtargetsmissing
      - alert: ForkyardCertificateExpiring
        expr: forkyard_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.node }} has under 14 days left
          runbook_url: docs/runbooks.md#forkyardcertificateexpiring

  - name: forkyard-control
    rules:
      - alert: ForkyardNoLeader
        expr: absent(forkyard_raft_leader == 1)
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No control node leads a quorum, so nothing can be created or changed
          runbook_url: docs/runbooks.md#forkyardnoleader
      - alert: ForkyardLeaderFlapping
        expr: max(changes(forkyard_raft_term[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: There have been {{ $value }} elections in 15 minutes
          runbook_url: docs/runbooks.md#forkyardleaderflapping
      - alert: ForkyardCommitsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(forkyard_raft_commit_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of commits take more than half a second
          runbook_url: docs/runbooks.md#forkyardcommitsslow
      - alert: ForkyardCatalogFilling
        expr: |
          max(
            forkyard_catalog_bytes{of="largest_team"} / ignoring (of) forkyard_catalog_bytes{of="share"}
            and on (instance) forkyard_raft_leader == 1
          ) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A team has used {{ $value | humanizePercentage }} of its share of the catalog
          runbook_url: docs/runbooks.md#forkyardcatalogfilling
      - alert: ForkyardBackupsFailing
        expr: sum(forkyard_backup_failing * on (instance) forkyard_raft_leader) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The catalog is not being backed up
          runbook_url: docs/runbooks.md#forkyardbackupsfailing

  - name: forkyard-workers
    rules:
      # The leader's word, since a follower's catalog may be old.
      - alert: ForkyardWorkerSilent
        expr: max(forkyard_catalog_workers{state="silent"} and on (instance) forkyard_raft_leader == 1) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Workers whose lease has lapsed: {{ $value }}"
          runbook_url: docs/runbooks.md#forkyardworkersilent
      - alert: ForkyardPagerStalled
        expr: forkyard_pager_stalled == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: The pager of {{ $labels.node }} does not answer, so its guests hang
          runbook_url: docs/runbooks.md#forkyardpagerstalled
      - alert: ForkyardWorkerRefusing
        expr: forkyard_worker_refusing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is short of memory or disk, and takes no work"
          runbook_url: docs/runbooks.md#forkyardworkerrefusing
      # Pressure comes and goes as the pager frees memory, so the rule looks at its share of the time.
      - alert: ForkyardWorkerShortOfMemory
        expr: avg_over_time(forkyard_worker_memory_pressure[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps taking memory from guests that are not idle"
          runbook_url: docs/runbooks.md#forkyardworkershortofmemory
      - alert: ForkyardGuestsWaiting
        expr: forkyard_runs_waiting > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Guests that wait for memory on {{ $labels.node }}: {{ $value }}"
          runbook_url: docs/runbooks.md#forkyardguestswaiting
      - alert: ForkyardCapacityLow
        expr: |
          sum(forkyard_worker_memory_bytes{state="reserved"})
            / sum(forkyard_worker_memory_bytes{state="capacity"}) > 0.9
          or
          sum(forkyard_worker_memory_bytes{state="used"})
            / sum(forkyard_worker_memory_bytes{state="budget"}) > 0.9
          or
          sum(forkyard_worker_vcpus{state="reserved"})
            / sum(forkyard_worker_vcpus{state="capacity"}) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sandboxes have taken {{ $value | humanizePercentage }} of the region
          runbook_url: docs/runbooks.md#forkyardcapacitylow
      - alert: ForkyardRunsFailing
        expr: increase(forkyard_run_failures_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Sandboxes keep failing on {{ $labels.node }}
          runbook_url: docs/runbooks.md#forkyardrunsfailing

  - name: forkyard-requests
    rules:
      # A request that finds the queue full never waits, so refusals count too.
      - alert: ForkyardRequestsWaiting
        expr: |
          sum(max_over_time(forkyard_queue_requests[1m])) > 0
          or
          sum(increase(forkyard_queue_exits_total{outcome=~"timed_out|queue_full"}[1m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Creates, forks or resumes keep waiting for room
          runbook_url: docs/runbooks.md#forkyardrequestswaiting
      - alert: ForkyardStartsFailing
        expr: sum(increase(forkyard_start_failures_total[10m])) > 5
        labels: {severity: critical}
        annotations:
          summary: Sandboxes keep failing to start
          runbook_url: docs/runbooks.md#forkyardstartsfailing
      - alert: ForkyardForksSlow
        expr: |
          histogram_quantile(0.9,
            sum by (le, placement) (rate(forkyard_fork_duration_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 10% of {{ $labels.placement }} forks take more than 2.5 s
          runbook_url: docs/runbooks.md#forkyardforksslow
      # Only the API's routes count, since a guest chooses the status of what is proxied to it.
      # One guest can fail the routes that ask its agent.
      - alert: ForkyardGatewayErrors
        expr: |
          sum by (node, instance) (rate(forkyard_gateway_requests_total{route=~"/.*", status=~"50[0234]",
              route!~"(/v1)?/sandboxes/[^/]*/(exec|fs|logs|metrics|ports|repl).*"}[5m]))
            / sum by (node, instance) (rate(forkyard_gateway_requests_total{route=~"/.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the API's requests fail at {{ $labels.node }}
          runbook_url: docs/runbooks.md#forkyardgatewayerrors

  - name: forkyard-store
    rules:
      - alert: ForkyardStoreUnavailable
        expr: sum by (node) (rate(forkyard_store_errors_total{kind="unavailable"}[2m])) > 0.05
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Requests from {{ $labels.node }} to the object store keep failing
          runbook_url: docs/runbooks.md#forkyardstoreunavailable
      - alert: ForkyardStoreDamaged
        expr: sum by (node) (increase(forkyard_store_errors_total{kind="damaged"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has read a damaged object"
          runbook_url: docs/runbooks.md#forkyardstoredamaged
      - alert: ForkyardCollectionFailing
        expr: sum(forkyard_collection_failing * on (instance) forkyard_raft_leader) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Garbage is not being deleted from the store
          runbook_url: docs/runbooks.md#forkyardcollectionfailing
