"""This process among the others: ranks, devices, signals, threads and timing."""
