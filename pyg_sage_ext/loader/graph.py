"""Pickled loaders and samplers of earlier versions look for their graph's class here."""

from pyg_sage_ext.sampling.topology import Topology as Graph

__all__ = ["Graph"]
