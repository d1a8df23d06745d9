"""How a call reaches its plan: directly, or as an operator that can be traced."""
