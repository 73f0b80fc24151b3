"""Pickles from releases 0.1.0 and 0.2.0 import `new_module` from this module."""

from . import create_converted_module

new_module = create_converted_module
