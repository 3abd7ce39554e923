"""What tests, benchmarks and reproductions share: project folders, servers, data, simulations."""
