"""The shipped binary and client against a stand-in for the CUDA driver (driver/state.h).

These tests check our use of the API. They prove nothing about hardware: tests/gpu does that.
"""
