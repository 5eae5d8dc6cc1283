"""Jobs made of several runs or systems: grids, sweeps, comparisons, tables and the report."""
