"""Several hosts on one store. Only a harness that is given `store=` loads it."""
