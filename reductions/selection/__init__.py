"""Top-k and sampling. `functional` checks a call and routes it; the others each run one."""
