"""The parts of an optimizer step: the loss scale, sample counts, the decision and the rollback."""
