"""Frozen weights that are on a card only while they are needed: `offload.frozen`, and stage 3."""
