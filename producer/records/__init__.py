"""From a reader's rows to sentences, with their targets, labels and conversations."""
