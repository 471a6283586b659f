"""Random programs on the emulated fabric, with and without faults. See docs/development.md."""
