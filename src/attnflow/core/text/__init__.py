"""Sentences, their words and answers, and what is explained in them."""
