"""Devices, precision and ranks."""
