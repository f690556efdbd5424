"""Whole models on the CPU, beside what their users run today."""
