"""Reaching the hosts, and giving them code and packages."""
