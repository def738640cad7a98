"""What HTTP workers and the scheduler say to each other: plain values, which can cross between processes."""
