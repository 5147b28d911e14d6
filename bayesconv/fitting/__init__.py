"""`fit`: a member per fold, one trainer, and a choice among methods on held-out examples."""
