"""Tests of the Triton back end."""
