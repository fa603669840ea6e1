"""Each fault, written once. Preflight and the rehearsal both use these rules."""
