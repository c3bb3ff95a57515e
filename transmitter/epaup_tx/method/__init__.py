"""The E-PAUP method, by Zymatica."""
