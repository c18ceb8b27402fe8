"""The control benchmarks: time to a given gain error, step for step, and Riccati solves."""
