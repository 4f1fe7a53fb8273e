"""Pickled loaders and samplers of earlier versions look for their relations' class here."""

from pyg_sage_ext.sampling.relation import Relation

__all__ = ["Relation"]
