# Each case gives a time at which its alert is quiet, and one at which it fires.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - name: a node that restarts is let be, and one that stays away is not
    interval: 1m
    input_series:
      - series: up{job="forkyard", node="worker-1"}
        values: 1 0 1 1 1 0x5
      - series: up{job="other", node="printer"}
        values: 0x10
    alert_rule_test:
      - {alertname: ForkyardNodeDown, eval_time: 2m}
      - alertname: ForkyardNodeDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: forkyard, node: worker-1}
            exp_annotations:
              summary: worker-1 does not answer
              runbook_url: docs/runbooks.md#forkyardnodedown

  - name: a node has five minutes to become ready
    interval: 1m
    input_series:
      - series: forkyard_ready{node="worker-1"}
        values: 0x10
      - series: forkyard_ready{node="worker-2"}
        values: 0x3 1x6
    alert_rule_test:
      - {alertname: ForkyardNodeNotReady, eval_time: 4m}
      - alertname: ForkyardNodeNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, node: worker-1}
            exp_annotations:
              summary: worker-1 is not ready, and its /readyz says why
              runbook_url: docs/runbooks.md#forkyardnodenotready

  - name: discovery has never answered
    interval: 1m
    input_series: []
    alert_rule_test:
      - {alertname: ForkyardTargetsMissing, eval_time: 4m}
      - alertname: ForkyardTargetsMissing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: forkyard}
            exp_annotations:
              summary: Prometheus does not know all of the region's nodes
              runbook_url: docs/runbooks.md#forkyardtargetsmissing

  - name: a worker has joined since discovery last answered
    interval: 1m
    input_series:
      - series: up{job="forkyard", role="worker"}
        values: 1x20
      - series: forkyard_catalog_workers{state="answering"}
        values: 1x9 2x10
      - series: forkyard_catalog_workers{state="silent"}
        values: 0x20
    alert_rule_test:
      - {alertname: ForkyardTargetsMissing, eval_time: 9m}
      - alertname: ForkyardTargetsMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus does not know all of the region's nodes
              runbook_url: docs/runbooks.md#forkyardtargetsmissing

  - name: a certificate has 14 days and 10 minutes left
    interval: 1m
    input_series:
      - series: forkyard_certificate_expiry_timestamp_seconds{node="gateway", certificate="site"}
        values: 1210200x20
    alert_rule_test:
      - {alertname: ForkyardCertificateExpiring, eval_time: 9m}
      - alertname: ForkyardCertificateExpiring
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, node: gateway, certificate: site}
            exp_annotations:
              summary: The site certificate of gateway has under 14 days left
              runbook_url: docs/runbooks.md#forkyardcertificateexpiring

  - name: the lead changes hands, and then its holder vanishes
    interval: 1m
    input_series:
      - series: forkyard_raft_leader{node="control-1"}
        values: 1 1 0x8
      - series: forkyard_raft_leader{node="control-2"}
        values: 0 0 1 1 1 stale
    alert_rule_test:
      - {alertname: ForkyardNoLeader, eval_time: 4m}
      - alertname: ForkyardNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No control node leads a quorum, so nothing can be created or changed
              runbook_url: docs/runbooks.md#forkyardnoleader

  - name: one election is no trouble, and four are
    interval: 1m
    input_series:
      - series: forkyard_raft_term{node="control-1"}
        values: 1 2x5 3 4 5x3
    alert_rule_test:
      - {alertname: ForkyardLeaderFlapping, eval_time: 5m}
      - alertname: ForkyardLeaderFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: There have been 4 elections in 15 minutes
              runbook_url: docs/runbooks.md#forkyardleaderflapping

  - name: commits slow down
    interval: 1m
    input_series:
      - series: forkyard_raft_commit_duration_seconds_bucket{le="0.5"}
        values: 0+100x15 1550+50x15
      - series: forkyard_raft_commit_duration_seconds_bucket{le="1"}
        values: 0+100x31
      - series: forkyard_raft_commit_duration_seconds_bucket{le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - {alertname: ForkyardCommitsSlow, eval_time: 15m}
      - alertname: ForkyardCommitsSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 1% of commits take more than half a second
              runbook_url: docs/runbooks.md#forkyardcommitsslow

  - name: only the leader's catalog counts
    interval: 1m
    input_series:
      - series: forkyard_raft_leader{instance="a"}
        values: 1x10
      - series: forkyard_raft_leader{instance="b"}
        values: 0x10
      - series: forkyard_catalog_workers{instance="a", state="silent"}
        values: 0x4 1x5
      - series: forkyard_catalog_workers{instance="b", state="silent"}
        values: 2x10
    alert_rule_test:
      - {alertname: ForkyardWorkerSilent, eval_time: 4m}
      - alertname: ForkyardWorkerSilent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Workers whose lease has lapsed: 1"
              runbook_url: docs/runbooks.md#forkyardworkersilent

  - name: a pager stalls
    interval: 1m
    input_series:
      - series: forkyard_pager_stalled{node="worker-1"}
        values: 0 0 1x3
    alert_rule_test:
      - {alertname: ForkyardPagerStalled, eval_time: 1m}
      - alertname: ForkyardPagerStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, node: worker-1}
            exp_annotations:
              summary: The pager of worker-1 does not answer, so its guests hang
              runbook_url: docs/runbooks.md#forkyardpagerstalled

  - name: a burst passes, and a shortage does not
    interval: 1m
    input_series:
      - series: forkyard_worker_refusing{node="worker-1"}
        values: 1 1 0x5 1x10
    alert_rule_test:
      - {alertname: ForkyardWorkerRefusing, eval_time: 6m}
      - alertname: ForkyardWorkerRefusing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, node: worker-1}
            exp_annotations:
              summary: worker-1 is short of memory or disk, and takes no work
              runbook_url: docs/runbooks.md#forkyardworkerrefusing

  - name: brief pressure passes, and pressure that keeps coming back does not
    interval: 1m
    input_series:
      - series: forkyard_worker_memory_pressure{node="worker-1"}
        values: 1x3 0x11 1x4 0 1x4 0 1x4
    alert_rule_test:
      - {alertname: ForkyardWorkerShortOfMemory, eval_time: 12m}
      - alertname: ForkyardWorkerShortOfMemory
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, node: worker-1}
            exp_annotations:
              summary: worker-1 keeps taking memory from guests that are not idle
              runbook_url: docs/runbooks.md#forkyardworkershortofmemory

  - name: guests wait for a moment, and then for long
    interval: 30s
    input_series:
      - series: forkyard_runs_waiting{node="worker-1"}
        values: 0 1 0 0 2x4
    alert_rule_test:
      - {alertname: ForkyardGuestsWaiting, eval_time: 30s}
      - alertname: ForkyardGuestsWaiting
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, node: worker-1}
            exp_annotations:
              summary: "Guests that wait for memory on worker-1: 2"
              runbook_url: docs/runbooks.md#forkyardguestswaiting

  - name: one full worker is fine while another has room
    interval: 1m
    input_series:
      - series: forkyard_worker_memory_bytes{node="a", state="capacity"}
        values: 100x30
      - series: forkyard_worker_memory_bytes{node="a", state="reserved"}
        values: 100x30
      - series: forkyard_worker_memory_bytes{node="b", state="capacity"}
        values: 100x30
      - series: forkyard_worker_memory_bytes{node="b", state="reserved"}
        values: 10x14 90x15
    alert_rule_test:
      - {alertname: ForkyardCapacityLow, eval_time: 14m}
      - alertname: ForkyardCapacityLow
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Sandboxes have taken 95% of the region
              runbook_url: docs/runbooks.md#forkyardcapacitylow

  - name: the budget can run out long before the reservations do
    interval: 1m
    input_series:
      - series: forkyard_worker_memory_bytes{state="budget"}
        values: 100x30
      - series: forkyard_worker_memory_bytes{state="used"}
        values: 50x14 95x15
    alert_rule_test:
      - {alertname: ForkyardCapacityLow, eval_time: 14m}
      - alertname: ForkyardCapacityLow
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Sandboxes have taken 95% of the region
              runbook_url: docs/runbooks.md#forkyardcapacitylow

  - name: a burst waits and is served, then requests keep waiting, then they are refused
    interval: 30s
    input_series:
      - series: forkyard_queue_requests{node="control-1"}
        values: 9x3 0x15 2x19 0x19
      - series: forkyard_queue_exits_total{node="control-1", outcome="queue_full"}
        values: 0x39 1+1x19
    alert_rule_test:
      - {alertname: ForkyardRequestsWaiting, eval_time: 6m}
      - alertname: ForkyardRequestsWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Creates, forks or resumes keep waiting for room
              runbook_url: docs/runbooks.md#forkyardrequestswaiting
      - alertname: ForkyardRequestsWaiting
        eval_time: 28m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Creates, forks or resumes keep waiting for room
              runbook_url: docs/runbooks.md#forkyardrequestswaiting

  - name: vCPUs run out too
    interval: 1m
    input_series:
      - series: forkyard_worker_vcpus{state="capacity"}
        values: 64x15
      - series: forkyard_worker_vcpus{state="reserved"}
        values: 64x15
    alert_rule_test:
      - {alertname: ForkyardCapacityLow, eval_time: 9m}
      - alertname: ForkyardCapacityLow
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Sandboxes have taken 100% of the region
              runbook_url: docs/runbooks.md#forkyardcapacitylow

  - name: one guest that crashes is its own affair
    interval: 1m
    input_series:
      - series: forkyard_run_failures_total{node="worker-1"}
        values: 0 1x10 3+2x5
    alert_rule_test:
      - {alertname: ForkyardRunsFailing, eval_time: 10m}
      - alertname: ForkyardRunsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, node: worker-1}
            exp_annotations:
              summary: Sandboxes keep failing on worker-1
              runbook_url: docs/runbooks.md#forkyardrunsfailing

  - name: the gateways' failures add up
    interval: 1m
    input_series:
      - series: forkyard_start_failures_total{instance="a"}
        values: 0x10 4x5
      - series: forkyard_start_failures_total{instance="b"}
        values: 0x13 4x2
    alert_rule_test:
      - {alertname: ForkyardStartsFailing, eval_time: 12m}
      - alertname: ForkyardStartsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Sandboxes keep failing to start
              runbook_url: docs/runbooks.md#forkyardstartsfailing

  - name: forks to other hosts slow down
    interval: 1m
    input_series:
      - series: forkyard_fork_duration_seconds_bucket{placement="other-host", le="2.5"}
        values: 0+100x15 1550+50x15
      - series: forkyard_fork_duration_seconds_bucket{placement="other-host", le="5"}
        values: 0+100x31
      - series: forkyard_fork_duration_seconds_bucket{placement="other-host", le="+Inf"}
        values: 0+100x31
    alert_rule_test:
      - {alertname: ForkyardForksSlow, eval_time: 15m}
      - alertname: ForkyardForksSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, placement: other-host}
            exp_annotations:
              summary: Over 10% of other-host forks take more than 2.5 s
              runbook_url: docs/runbooks.md#forkyardforksslow

  - name: a guest's errors are not the gateway's
    interval: 1m
    input_series:
      - series: forkyard_gateway_requests_total{node="gateway", route="/sandboxes", status="201"}
        values: 0+100x20
      - series: forkyard_gateway_requests_total{node="gateway", route="/sandboxes", status="503"}
        values: 0x10 50+50x9
      - series: forkyard_gateway_requests_total{node="gateway", route="preview", status="500"}
        values: 0+900x20
      - series: forkyard_gateway_requests_total{node="gateway", route="/sandboxes/{sandboxID}/metrics", status="503"}
        values: 0+12x20
    alert_rule_test:
      - {alertname: ForkyardGatewayErrors, eval_time: 10m}
      - alertname: ForkyardGatewayErrors
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, node: gateway}
            exp_annotations:
              summary: Over 5% of the API's requests fail at gateway
              runbook_url: docs/runbooks.md#forkyardgatewayerrors

  - name: a blip passes, and an outage does not
    interval: 1m
    input_series:
      - series: forkyard_store_errors_total{node="worker-1", kind="unavailable", process="pager"}
        values: 0 20x8 40+20x8
    alert_rule_test:
      - {alertname: ForkyardStoreUnavailable, eval_time: 5m}
      - alertname: ForkyardStoreUnavailable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, node: worker-1}
            exp_annotations:
              summary: Requests from worker-1 to the object store keep failing
              runbook_url: docs/runbooks.md#forkyardstoreunavailable

  - name: one damaged object is enough
    interval: 1m
    input_series:
      - series: forkyard_store_errors_total{node="worker-1", kind="damaged"}
        values: 0x5 1x5
    alert_rule_test:
      - {alertname: ForkyardStoreDamaged, eval_time: 5m}
      - alertname: ForkyardStoreDamaged
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, node: worker-1}
            exp_annotations:
              summary: worker-1 has read a damaged object
              runbook_url: docs/runbooks.md#forkyardstoredamaged

  - name: every round fails
    interval: 1m
    input_series:
      - series: forkyard_collection_failing{instance="a"}
        values: 0 1x40
      - series: forkyard_raft_leader{instance="a"}
        values: 1x41 0x5
    alert_rule_test:
      - {alertname: ForkyardCollectionFailing, eval_time: 20m}
      - {alertname: ForkyardCollectionFailing, eval_time: 43m}
      - alertname: ForkyardCollectionFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Garbage is not being deleted from the store
              runbook_url: docs/runbooks.md#forkyardcollectionfailing

  - name: a team nears its share by the leader's budget, whatever a follower's is
    interval: 1m
    input_series:
      - series: forkyard_catalog_bytes{instance="a", of="largest_team"}
        values: 70x9 90x10
      - series: forkyard_catalog_bytes{instance="a", of="share"}
        values: 100x20
      - series: forkyard_raft_leader{instance="a"}
        values: 1x20
      - series: forkyard_catalog_bytes{instance="b", of="largest_team"}
        values: 70x9 90x10
      - series: forkyard_catalog_bytes{instance="b", of="share"}
        values: 50x20
      - series: forkyard_raft_leader{instance="b"}
        values: 0x20
    alert_rule_test:
      - {alertname: ForkyardCatalogFilling, eval_time: 14m}
      - alertname: ForkyardCatalogFilling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A team has used 90% of its share of the catalog
              runbook_url: docs/runbooks.md#forkyardcatalogfilling

  - name: every automatic backup fails
    interval: 1m
    input_series:
      - series: forkyard_backup_failing{instance="a"}
        values: 0 1x45
      - series: forkyard_raft_leader{instance="a"}
        values: 1x41 0x5
    alert_rule_test:
      - {alertname: ForkyardBackupsFailing, eval_time: 20m}
      - {alertname: ForkyardBackupsFailing, eval_time: 43m}
      - alertname: ForkyardBackupsFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The catalog is not being backed up
              runbook_url: docs/runbooks.md#forkyardbackupsfailing
