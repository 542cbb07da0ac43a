"""Speed and size, as ratios in one run. `python -m benchmarks [NAME...]` prints them beside their targets."""
