"""Puts real router processes through faults and floods, on loopback."""
