"""Linear forms: their coefficients, the programs that they lower to, and their derivatives."""
