"""What listens to a run: schedules, stopping rules, averages, logs and the progress bar."""
