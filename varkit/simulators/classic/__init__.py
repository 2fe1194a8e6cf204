"""Gymnasium's classic control tasks, as formulas that give its episodes bit for bit."""
