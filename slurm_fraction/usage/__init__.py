"""What any user can ask: status, report and the metrics."""
