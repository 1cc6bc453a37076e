"""What a run tells: its scores, `result.json`, the printed summary and `report.html`."""
