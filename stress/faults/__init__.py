"""One fault at each point of each operation, on the simulator."""
