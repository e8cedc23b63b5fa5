# Prometheus rules for slurm-fraction. They expect the agents in a scrape job named slurm-fraction.
groups:
  - name: slurm-fraction
    rules:
      - alert: SlurmFractionAgentDown
        expr: up{job="slurm-fraction"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer"
          description: No fraction starts on its node. Run `systemctl status slurm-fraction-agent` there.

      - alert: SlurmFractionNotScraped
        expr: absent(up{job="slurm-fraction"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no target in the job slurm-fraction
          description: A dead agent would go unnoticed. Add each GPU node's metrics_listen to that job.

      - alert: SlurmFractionGpuUnfit
        expr: slurm_fraction_gpu_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} takes no fractions"
          description: "`slurm-fraction status` gives the cause."

      - alert: SlurmFractionJobsRefused
        expr: increase(slurm_fraction_refusals_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} keeps refusing jobs"
          description: Run `slurm-fraction check` there, and read the agent's log.

      - alert: SlurmFractionMpsRestarting
        expr: increase(slurm_fraction_mps_restarts_total[1h]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "MPS keeps failing on {{ $labels.node }}"
          description: Read the agent's log, and look for Xid errors in the kernel's.

      - alert: SlurmFractionRecordsStuck
        # On a busy node some record is always waiting, but there the count also falls.
        expr: slurm_fraction_spool_depth > 0 and resets(slurm_fraction_spool_depth[30m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Usage records wait on {{ $labels.node }}"
          description: sacct does not show them yet. See whether the node reaches slurmdbd.

      - alert: SlurmFractionJobOverLimit
        expr: slurm_fraction_job_memory_used_bytes > 1.1 * slurm_fraction_job_memory_limit_bytes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_id }} stays over its limit on {{ $labels.node }}"
          description: It should have been stopped, and its neighbours may run out of memory. Read the agent's log.
