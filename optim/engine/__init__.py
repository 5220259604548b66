"""All that no optimizer owns: plans, checks, clipping, graph capture and DTensors."""
