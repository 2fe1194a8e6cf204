"""Forks of an agent, trained on under changed settings."""
