"""Finds objects in images, with DETR."""
