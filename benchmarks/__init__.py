"""Speed benchmarks, run by `python -m benchmarks`, and accuracy experiments, run one by one."""
