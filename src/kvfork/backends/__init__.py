"""Runs a spec on a batch. Each subpackage is one implementation, behind `platform.Platform`."""
