"""The parts of a generated answer that take more than a line to build."""
